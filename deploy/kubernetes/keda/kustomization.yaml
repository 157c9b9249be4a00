apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaled-object.yaml]
patches:
  # Otherwise every `kubectl apply` would undo KEDA's choice.
  - target: {kind: Deployment, labelSelector: device=cpu}
    patch: |
      - {op: remove, path: /spec/replicas}
