apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: narrowcast
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: narrowcast}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # A new replica begins by building. That burst must not summon more, and its cache is worth keeping.
    scaleUp:
      stabilizationWindowSeconds: 120
    scaleDown:
      stabilizationWindowSeconds: 900
