apiVersion: apps/v1
kind: Deployment
metadata:
  name: nndriver
spec:
  # The autoscaler sets the number of replicas. An update needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: nndriver}
  template:
    metadata:
      labels: {app: nndriver}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # The pause below, and then 30 seconds for calls to finish.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: nndriver}
      containers:
        - name: nndriver
          image: nndriver
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --token-file=/secrets/token/token
            - --compute=opencl,litert,reference # Named, so that a pod which finds no GPU fails.
            - --model-folder=/models
            - --metrics=0.0.0.0:9464
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          # Kubernetes' own gRPC probe cannot speak TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            preStop: # The balancer has to hear that this pod is leaving before it refuses calls.
              exec: {command: [sleep, "15"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            - {name: token, mountPath: /secrets/token, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: home, mountPath: /var/lib/nndriver}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: nndriver-tls, defaultMode: 288}} # 0440
        - {name: token, secret: {secretName: nndriver-token, defaultMode: 288}}
        - {name: models, emptyDir: {}} # Put the volume of your named models here.
        - {name: home, emptyDir: {sizeLimit: 12Gi}} # The store, our cache and NVIDIA's.
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
---
# Headless: its name gives the balancer the address of each replica that is ready.
apiVersion: v1
kind: Service
metadata:
  name: nndriver-replicas
spec:
  clusterIP: None
  selector: {app: nndriver}
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9464}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nndriver
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nndriver}
