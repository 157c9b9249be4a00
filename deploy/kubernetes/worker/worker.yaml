apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  labels: {device: cpu}
spec:
  replicas: 2
  selector:
    matchLabels: {app: gradmill-worker, device: cpu}
  template:
    metadata:
      labels: {app: gradmill-worker, device: cpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than GRADMILL_DRAIN_S. Jobs that are still unfinished then go to another worker.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradmill-worker
          command: [gradmill, worker, --device, cpu]
          envFrom: [{configMapRef: {name: settings}}]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: secrets, key: REDIS_PASSWORD}
            - name: GRADMILL_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: GRADMILL_CALLBACK_SECRET
              valueFrom:
                secretKeyRef: {name: secrets, key: GRADMILL_CALLBACK_SECRET, optional: true}
            # torch would otherwise start a thread for each core of the node.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports: [{name: metrics, containerPort: 9100}]
          startupProbe:
            httpGet: {path: /health/live, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health/live, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 9Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
