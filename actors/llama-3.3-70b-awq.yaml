# Needs 5 GPUs of 24 GB.
# A 4-bit target is on four GPUs of one node, and the drafter is on the fifth.
# The drafter is gated, so every node needs HF_TOKEN.
target:
  model: casperhansen/llama-3.3-70b-instruct-awq
  device: cuda
  tensor_parallel: 4
  max_model_len: 32768
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
  placement: dedicated
