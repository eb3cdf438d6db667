# A head on AWS, and GPU workers for actors/qwen3-32b-tp4.yaml that start when an engine asks for them.
# Replace YOUR_AMI, run `hf auth login`, and then, from the root of a clone:
#
#   ray up clusters/launcher.yaml
#   ray dashboard clusters/launcher.yaml  # forwards port 8265; leave it running
#   ray job submit --runtime-env clusters/runtime-env.yaml -- python -m rayspec batch examples/requests.jsonl /tmp/results.jsonl --config actors/qwen3-32b-tp4.yaml --set timeouts.placement=1800
#
# A new worker has to boot, pull the image and install torch, so an engine needs the longer timeouts.placement.
cluster_name: rayspec
auth_mode: token  # `ray up` copies ~/.ray/auth_token to the nodes, and creates it if there is none
max_workers: 2
idle_timeout_minutes: 15
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # a stopped node's disk is still billed
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311-cu130  # has a C compiler
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env HF_TOKEN_PATH=/home/ray/hf_token
    - --env RAY_worker_niceness=0  # at Ray's default of 15, an engine starves on a busy node
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps models off the head
    node_config: &machine
      InstanceType: m6i.xlarge
      # torch needs NVIDIA driver 580 or later, and Ray's default is an old Ubuntu 18.04 AMI. This prints one that has it:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: YOUR_AMI
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Throughput: 500}  # for the AMI, the image and 66 GB of weights
  target:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *machine
      InstanceType: g6e.12xlarge  # four L40S
  draft:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 4, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6e.xlarge  # one L40S
file_mounts:
  ~/rayspec: .
  # Each node downloads models itself. Remove this line if you have no hub token and no gated model.
  # It is not mounted in ~/.cache, where Docker would create folders that only root can write to.
  ~/hf_token: ~/.cache/huggingface/token
rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]
setup_commands:
  - pip install --no-cache-dir -c ~/rayspec/constraints.txt ~/rayspec
