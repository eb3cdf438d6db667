# Answers a batch file with Qwen3-32B on five GPUs, and then deletes the cluster. A retry resumes the output.
# Needs KubeRay 1.6 or later, the image from clusters/Dockerfile, and GPUs of 24 GB or more with NVIDIA driver 580 or later.
# KubeRay adds the probes and /dev/shm. First create the secret:
#   kubectl create secret generic rayspec --from-literal=HF_TOKEN=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayspec-batch
spec:
  entrypoint: >-
    rayspec batch s3://YOUR_BUCKET/requests.jsonl s3://YOUR_BUCKET/results.jsonl
    --config /home/ray/rayspec/actors/qwen3-32b-tp4.yaml --set timeouts.placement=1800
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay creates the token, and gives it to every pod
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}  # keeps models off the head
      template:
        spec:
          containers:
            - name: head
              image: YOUR_REGISTRY/rayspec
              envFrom: [{secretRef: {name: rayspec}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 20Gi}
    workerGroupSpecs:
      - groupName: target
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayspec
                envFrom: [{secretRef: {name: rayspec}}]
                resources:  # the pod downloads 66 GB of weights
                  limits: {cpu: "16", memory: 128Gi, ephemeral-storage: 120Gi, nvidia.com/gpu: "4"}
      - groupName: draft
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayspec
                envFrom: [{secretRef: {name: rayspec}}]
                resources:  # the pod downloads 4 GB of weights
                  limits: {cpu: "3", memory: 16Gi, ephemeral-storage: 20Gi, nvidia.com/gpu: "1"}
