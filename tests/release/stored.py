"""The commands that write one file of each stored format. They run in a folder that holds `target` and the inputs."""

TARGET = ["--target", "target"]
COMMANDS = {
    "batch": ["batch", "requests.jsonl", "batch.jsonl", "--config", "settings.yaml", "--max-tokens", 6],
    "train": [
        *("train", "prompts.jsonl", *TARGET, "--output", "head"),
        *("--max-tokens", 6, "--epochs", 1, "--draft-vocab", 64, "--temperature", 1),
    ],
    "bench": [
        *("bench", "prompts.jsonl", *TARGET, "--draft", "target", "--set", "speculation.policy=constant"),
        *("--limit", 1, "--max-tokens", 8, "--output", "bench.json", "--profile", "profile.json"),
        *("--trace", "trace.json"),
    ],
    "simulate": ["simulate", "traffic.csv", "--profile", "profile.json", "--output", "simulation.json"],
    "eval": [
        *("eval", "ds1000", "--data", "problems.jsonl", "--run-code", "--output", "evaluation", *TARGET),
        *("--variant", "plain: speculation.length=0", "--max-tokens", 6),
    ],
}
