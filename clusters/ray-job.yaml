# First create the secret `rayspec`, with HF_TOKEN and the bucket's credentials. A retry resumes the output.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayspec-batch
spec:
  entrypoint: >-
    rayspec batch s3://YOUR_BUCKET/requests.jsonl s3://YOUR_BUCKET/results.jsonl
    --config /home/ray/rayspec/actors/qwen3-32b-tp4.yaml
  runtimeEnvYAML: |
    env_vars:
      HF_HOME: /tmp/huggingface
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_REGISTRY/rayspec
              envFrom: [{secretRef: {name: rayspec}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
          volumes: [{name: shm, emptyDir: {medium: Memory}}]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayspec
                envFrom: [{secretRef: {name: rayspec}}]
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "5"}
                volumeMounts: [{name: shm, mountPath: /dev/shm}]
            volumes: [{name: shm, emptyDir: {medium: Memory}}]
