# Both models on one GPU of 24 GB or more.
target:
  model: Qwen/Qwen3-8B
  device: cuda
  max_model_len: 16384
draft:
  model: Qwen/Qwen3-0.6B
  placement: colocated
