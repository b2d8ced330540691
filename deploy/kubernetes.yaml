# One server on one node. First:
#   kubectl create secret generic partita --from-literal=api-key=... --from-literal=admin-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: partita
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: partita
spec:
  strategy:
    type: Recreate  # the new pod needs the old one's GPU
  selector:
    matchLabels: {app: partita}
  template:
    metadata:
      labels: {app: partita}
    spec:
      terminationGracePeriodSeconds: 45  # longer than server.drain_seconds
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: partita
          image: registry.example/partita:0.1.0  # built from deploy/Dockerfile
          args: [model=qwen3_8b, cache_dir=/data/partita, server.metrics_port=9090]
          env:
            - {name: HF_HOME, value: /data/huggingface}
            - name: PARTITA_API_KEY
              valueFrom:
                secretKeyRef: {name: partita, key: api-key}
            - name: PARTITA_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: partita, key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          # /live answers while the model downloads and loads, so no start-up probe is needed.
          livenessProbe:
            httpGet: {path: /live, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: partita}
        - name: shared-memory  # for NCCL, with tp above 1
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: partita
spec:
  selector: {app: partita}
  ports:
    - {name: http, port: 8000, targetPort: http}
