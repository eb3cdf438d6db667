# Uploads the clone, so the nodes need only rayspec's dependencies and a C compiler.
working_dir: .
excludes: [/.git, /.venv, /benchmarks, /docs, /tests]

# Your shell's variables do not reach a job. Give HF_TOKEN to the nodes, as docs/clusters.md shows: here, Ray's dashboard
# would display it. If the nodes share a disk, a cache on it saves each its own download:
# env_vars:
#   HF_HUB_CACHE: /mnt/shared/huggingface
