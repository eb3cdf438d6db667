version: 1
target:
  model: target
  tensor_parallel: 1
  device: cpu
  dtype: auto
  matmul: exact
  threads: 1
  max_model_len: 256
  kv_cache_tokens: 1024
draft: {model: target, placement: colocated, quantize: int8, threads: auto}
speculation: {policy: svip, length: 3, entropy_threshold: 0.5, overlap: none, token_budget: 8, lookup: false}
scheduler: {max_running: 4, prompt_chunk: 32, prefix_cache: true}
timeouts: {placement: 60, load: 300, job: 300, stall: 60, recovery: 300}
trace: null
replicas: 1
prefill_replicas: 0
autoscaling: {min_replicas: 1, max_replicas: 1, work_per_replica: 500, up_seconds: 1, down_seconds: 9}
routing: {policy: least_loaded, predictor: null, ageing: 3, max_replays: 2}
reward: {model: null, function: null, threshold: 0.7, delimiter: "\n\n", longest_step: 256}
