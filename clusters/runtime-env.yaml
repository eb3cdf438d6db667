# Uploads the clone, so the nodes need only rayspec's dependencies and a C compiler.
working_dir: .
excludes: [tests, docs]
env_vars:
  # Your shell's variables do not reach a job. A shared cache saves each node its own download.
  HF_HOME: /mnt/shared/huggingface
