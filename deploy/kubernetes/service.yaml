apiVersion: v1
kind: Service
metadata:
  name: narrowcast
  labels: {app.kubernetes.io/name: narrowcast}
spec:
  selector: {app.kubernetes.io/name: narrowcast}
  ports:
    - {name: http, port: 80, targetPort: http}
