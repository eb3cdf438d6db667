# First: kubectl create secret generic rayspec --from-literal=RAYSPEC_API_KEY=... --from-literal=HF_TOKEN=...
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
          draft: {model: Qwen/Qwen3-1.7B, placement: dedicated}
  rayClusterConfig:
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
