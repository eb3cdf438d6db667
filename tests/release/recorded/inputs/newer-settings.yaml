version: 1
target:
  model: target
  revision: null
  device: cpu
  activations: bfloat16
  kernels: auto
  threads: 1
  kv_cache_tokens: 1024
  chat_template: template.jinja
  template_date: 2026-01-31
draft: {model: target, revision: null, placement: colocated}
speculation: {suffix: true, tree: true}
scheduler: {swap_space: 0.5}
routing: {head_start: 4, max_pause: 2}
timeouts: {pause: 300}
lora: {sql: adapter}
