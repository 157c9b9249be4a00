# Names that resolve to every pod, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: api-pods
spec:
  clusterIP: None
  selector: {app: gradmill-api}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: worker-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: gradmill-worker}
  ports: [{name: metrics, port: 9100}]
