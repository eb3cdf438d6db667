"""Answer a table of questions with Ray Data. Usage: python parquet_pipeline.py INPUT OUTPUT [TARGET]

INPUT is a Parquet file or folder with a `question` column. OUTPUT is a folder on shared storage, or a URI.
"""

import sys

import ray

import rayspec

source, destination, *target = sys.argv[1:]


def with_chat(row: dict) -> dict:
    return row | {"chat": [{"role": "user", "content": row["question"]}]}


questions = ray.data.read_parquet(source).map(with_chat)
params = rayspec.SamplingParams(max_tokens=64, temperature=0.7)
answers = rayspec.data.generate(questions, *target, params=params, column="chat")
answers.drop_columns(["chat", "token_ids"]).write_parquet(destination)
print(ray.data.read_parquet(destination).select_columns(["question", "text", "error"]).to_pandas())
