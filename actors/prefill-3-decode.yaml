# Needs 4 GPUs of 48 GB.
# One replica prefills prompts and predicts their answers' lengths, and three decode.
# The head and its length predictor are from `rayspec train --target Qwen/Qwen3-8B --output /mnt/shared/qwen3-8b-head`.
target:
  model: Qwen/Qwen3-8B
  device: cuda
draft:
  model: /mnt/shared/qwen3-8b-head
  placement: colocated
prefill_replicas: 1
replicas: 3
routing:
  policy: predicted
  predictor: /mnt/shared/qwen3-8b-head
