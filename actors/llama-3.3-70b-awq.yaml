# A 4-bit target on four GPUs, 24 GB or more each, and the drafter on a fifth. The drafter is gated: set HF_TOKEN.
target:
  model: casperhansen/llama-3.3-70b-instruct-awq
  device: cuda
  tensor_parallel: 4
  max_model_len: 32768
draft:
  model: meta-llama/Llama-3.2-1B-Instruct
  placement: dedicated
