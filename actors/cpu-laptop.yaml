# One process holds both models, which take turns on all the cores. About 6 GB of memory.
target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  device: cpu
  kv_cache_tokens: 4096
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
