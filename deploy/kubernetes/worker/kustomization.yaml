# The CPU workers. The GPU workers are a patched copy.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml]
