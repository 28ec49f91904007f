# A Service alone balances connections, and a gRPC client makes only one. haproxy balances calls.
apiVersion: v1
kind: Service
metadata:
  name: nndriver
spec:
  selector: {app: nndriver-balancer}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nndriver-balancer
spec:
  replicas: 2
  selector:
    matchLabels: {app: nndriver-balancer}
  template:
    metadata:
      labels: {app: nndriver-balancer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        fsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: nndriver-balancer}
      containers:
        - name: haproxy
          image: haproxy:2.6
          args: [haproxy, -f, /etc/haproxy/haproxy.cfg]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: NNDRIVER_REPLICAS, value: nndriver-replicas.$(NAMESPACE).svc.cluster.local}
            - {name: NNDRIVER_TLS, value: /secrets/tls}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: status, containerPort: 8404}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: status}
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: configuration, mountPath: /etc/haproxy, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - {name: configuration, configMap: {name: nndriver-balancer}}
        - {name: tls, secret: {secretName: nndriver-tls, defaultMode: 288}} # 0440
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nndriver-balancer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nndriver-balancer}
