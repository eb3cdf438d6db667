# Needs 1 GPU of 24 GB.
# Both models share it, which leaves about 2 GB for the KV cache. On a GPU of 48 GB, remove max_model_len.
target:
  model: Qwen/Qwen3-8B
  device: cuda
  max_model_len: 4096
draft:
  model: Qwen/Qwen3-0.6B
  placement: colocated
