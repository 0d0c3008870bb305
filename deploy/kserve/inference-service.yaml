# Narrowcast as a custom predictor that speaks the Open Inference Protocol. It serves every network in the
# bucket, at /v2/models/{name}/infer. No replica is ready until it has published and loaded "minilm".
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    # Not zero: a replica that starts has to build its networks.
    minReplicas: 1
    maxReplicas: 10
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: registry.example.com/narrowcast:0.2.0
        ports:
          - {containerPort: 8000, protocol: TCP}
        envFrom:
          - secretRef: {name: narrowcast-keys}
        env:
          - {name: PROTOCOL, value: v2}
          - {name: AWS_REGION, value: us-east-1}
          - {name: NARROWCAST_STORE, value: "s3://your-bucket/narrowcast"}
          - {name: NARROWCAST_MODEL, value: "minilm=hf://Xenova/all-MiniLM-L6-v2"}
          - {name: NARROWCAST_PRECISION, value: int8}
          # These fit the volume below. The limits on memory follow from the container's.
          - {name: NARROWCAST_CACHE_BYTES, value: 4GiB}
          - {name: NARROWCAST_MAX_UPLOADS, value: "2"}
          - {name: NARROWCAST_MAX_UPLOAD_BYTES, value: 512MiB}
          # Together within the 30 seconds that a pod gets by default.
          - {name: NARROWCAST_SHUTDOWN_DELAY_SECONDS, value: "5"}
          - {name: NARROWCAST_DRAIN_TIMEOUT_SECONDS, value: "20"}
        resources:
          requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 9Gi}
          limits: {cpu: "2", memory: 4Gi, ephemeral-storage: 9Gi}
        securityContext:
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
          timeoutSeconds: 3
        # KServe adds none by itself, and only a restart ends a run that cannot be stopped.
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          initialDelaySeconds: 60
          timeoutSeconds: 5
          failureThreshold: 6
        volumeMounts:
          - {name: data, mountPath: /data}
    volumes:
      - name: data
        emptyDir: {sizeLimit: 8Gi}
