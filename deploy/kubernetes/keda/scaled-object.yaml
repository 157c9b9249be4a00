apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  # Never 0: without a live worker, a waiting request is refused and so never queues.
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        # The Prometheus that scrapes the pool.
        serverAddress: http://prometheus.monitoring.svc:9090
        # Every API process reports the same queue.
        query: max(gradmill_queue_depth)
        # Waiting jobs for each worker.
        threshold: "4"
