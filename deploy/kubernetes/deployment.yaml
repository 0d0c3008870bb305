apiVersion: apps/v1
kind: Deployment
metadata:
  name: narrowcast
  labels: {app.kubernetes.io/name: narrowcast}
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: narrowcast}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: narrowcast}
    spec:
      # Or Kubernetes describes the Service in variables such as NARROWCAST_PORT=tcp://..., which read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: narrowcast}
      containers:
        - name: narrowcast
          image: narrowcast
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: narrowcast-settings}
            - secretRef: {name: narrowcast-keys}
          env:
            # These add up to the limits below; docs/deployment.md has the sums.
            - {name: NARROWCAST_THREADS, value: "2"}
            - {name: NARROWCAST_MEMORY_BYTES, value: 2GiB}
            - {name: NARROWCAST_MAX_RUNS, value: "2"}
            - {name: NARROWCAST_MAX_RUN_BYTES, value: 512MiB}
            - {name: NARROWCAST_MAX_BUILDS, value: "1"}
            - {name: NARROWCAST_BUILD_MEMORY_BYTES, value: 3GiB}
            - {name: NARROWCAST_MAX_BODY_BYTES, value: 32MiB}
            - {name: NARROWCAST_MAX_BUFFERED_BYTES, value: 128MiB}
            - {name: NARROWCAST_CACHE_BYTES, value: 10GiB}
            - {name: NARROWCAST_MAX_UPLOADS, value: "4"}
            - {name: NARROWCAST_MAX_UPLOAD_BYTES, value: 1GiB}
            # Requests still arrive for a moment after SIGTERM, until every node has dropped the endpoint.
            - {name: NARROWCAST_SHUTDOWN_DELAY_SECONDS, value: "10"}
            - {name: NARROWCAST_DRAIN_TIMEOUT_SECONDS, value: "60"}
          resources:
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 24Gi}
            limits: {memory: 8Gi, ephemeral-storage: 24Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port opens once the store's records have been read.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          emptyDir: {sizeLimit: 23Gi}
