# The devices of actors/qwen3-32b-tp4.yaml. The workers stay up: an engine checks free devices, and does not ask for more.
cluster_name: rayspec
max_workers: 2
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}
  target:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      InstanceType: g6e.12xlarge
      BlockDeviceMappings: *disk
  draft:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      InstanceType: g6e.xlarge
      BlockDeviceMappings: *disk
file_mounts:
  ~/rayspec: .
rsync_filter: [.gitignore]
setup_commands:
  - pip install -c ~/rayspec/constraints.txt ~/rayspec
