# Needs 17 GPUs of 24 GB.
# Four replicas of the target, each on four GPUs of one node, share one drafter on a GPU of its own.
# For a drafter on another kind of GPU, set both target.accelerator_type and draft.accelerator_type, as in H100 and L40S.
target:
  model: Qwen/Qwen3-32B
  device: cuda
  tensor_parallel: 4
replicas: 4
draft:
  model: Qwen/Qwen3-1.7B
  placement: pool
  replicas: 1
