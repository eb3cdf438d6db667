"""Talk to `rayspec serve` with OpenAI's SDK. Usage: python openai_client.py [BASE_URL]"""

import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("RAYSPEC_API_KEY", "none"))
model = client.models.list().data[0].id

question = [{"role": "user", "content": "Why is the sky blue?"}]
for chunk in client.chat.completions.create(model=model, messages=question, max_tokens=64, seed=1, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]


question = [{"role": "user", "content": "Classify this review as JSON: 'A wonderful film.'"}]
answer = client.chat.completions.parse(model=model, messages=question, response_format=Review)
print(answer.choices[0].message.parsed.model_dump_json())
