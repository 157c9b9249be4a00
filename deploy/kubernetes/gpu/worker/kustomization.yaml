# One worker for each GPU. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../worker]
nameSuffix: -gpu
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: worker
        labels: {device: gpu}
      spec:
        replicas: 1
        # A new worker cannot start before an old one has freed its GPU.
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        selector:
          matchLabels: {device: gpu}
        template:
          metadata:
            labels: {device: gpu}
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: gradmill-worker-cuda
                command: [gradmill, worker, --device, cuda]
                resources:
                  requests: {memory: 4Gi}
                  limits: {memory: 10Gi, nvidia.com/gpu: 1}
