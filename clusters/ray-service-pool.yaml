# Serves four replicas of Qwen3-32B, on four GPUs each, with one draft GPU for all. A replica goes for each 15 idle
# minutes, down to none, and requests bring them back.
# Needs KubeRay 1.6 or later, the image from clusters/Dockerfile, and GPUs of 24 GB or more with NVIDIA driver 580 or later.
# KubeRay adds the probes and /dev/shm. First create the secret:
#   kubectl create secret generic rayspec --from-literal=RAYSPEC_API_KEY=... --from-literal=HF_TOKEN=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rayspec
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # the pod's address, which the Service needs
      port: 8000
    applications:
      - name: rayspec
        import_path: rayspec.serve:build_app
        route_prefix: /
        args:
          target: {model: Qwen/Qwen3-32B, device: cuda, tensor_parallel: 4}
          draft: {model: Qwen/Qwen3-1.7B, placement: pool, replicas: 1}
          replicas: 4
          autoscaling: {min_replicas: 0, max_replicas: 4, down_seconds: 900}
          # A GPU node may have to boot and pull the image, and a request waits for that and for the weights.
          timeouts: {placement: 1800, recovery: 3600}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay creates the token, and gives it to every pod
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 900}  # keeps the pods, and their downloads, while an engine restarts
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
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 20Gi}
    workerGroupSpecs:
      - groupName: target
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayspec
                envFrom: [{secretRef: {name: rayspec}}]
                ports: [{name: serve, containerPort: 8000}]
                resources:  # the pod downloads 66 GB of weights
                  limits: {cpu: "16", memory: 128Gi, ephemeral-storage: 120Gi, nvidia.com/gpu: "4"}
      - groupName: draft
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: YOUR_REGISTRY/rayspec
                envFrom: [{secretRef: {name: rayspec}}]
                ports: [{name: serve, containerPort: 8000}]
                resources:  # the pod downloads 4 GB of weights
                  limits: {cpu: "3", memory: 16Gi, ephemeral-storage: 20Gi, nvidia.com/gpu: "1"}
