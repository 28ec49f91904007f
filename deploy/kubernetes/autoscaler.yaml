apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: nndriver
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nndriver}
  minReplicas: 2
  maxReplicas: 8 # haproxy.cfg has places for 32.
  metrics:
    # It needs an adapter that offers Prometheus' metrics to Kubernetes.
    - type: Pods
      pods:
        metric: {name: nndriver_queue_length}
        target: {type: AverageValue, averageValue: "4"}
    # With small models a worker's one core of Python runs out before its GPU does.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 900m}
  behavior:
    scaleDown: # A replica that goes takes its clients' streams with it.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
