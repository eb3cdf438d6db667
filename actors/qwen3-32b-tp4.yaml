# The target on four GPUs of one node, 24 GB or more each, and the drafter on a fifth, which can be on another node.
target:
  model: Qwen/Qwen3-32B
  device: cuda
  tensor_parallel: 4
draft:
  model: Qwen/Qwen3-1.7B
  placement: dedicated
