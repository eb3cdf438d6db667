# Needs 5 GPUs of 24 GB.
# The target is on four GPUs of one node. The drafter is on the fifth, which can be on another node.
target:
  model: Qwen/Qwen3-32B
  device: cuda
  tensor_parallel: 4
draft:
  model: Qwen/Qwen3-1.7B
  placement: dedicated
