# Needs a CPU and 6 GB of free memory.
# One process holds both models, which take turns on all the cores.
target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  device: cpu
  kv_cache_tokens: 4096
draft:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
