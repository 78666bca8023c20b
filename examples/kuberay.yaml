# kubectl apply -f examples/kuberay.yaml
# The image needs rlkit[cluster], and the claim `rlkit-shared` must be ReadWriteMany.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlkit
spec:
  entrypoint: python -m rlkit algorithm=dapo model=qwen3_8b cluster.gpus=16 output_dir=/shared/runs/first
  backoffLimit: 3  # each further try resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template: &pod
        spec:
          containers:
            - name: ray
              image: YOUR_IMAGE
              env:
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: rlkit-shared}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        rayStartParams: {}
        template: *pod
