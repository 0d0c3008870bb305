# Narrowcast as a custom predictor that speaks the Open Inference Protocol. It serves every network in the
# bucket, at /v2/models/{name}/infer. Publish "minilm" first: no replica is ready until it has loaded that.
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
        image: registry.example.com/narrowcast:0.1.0
        ports:
          - {containerPort: 8000, protocol: TCP}
        envFrom:
          - secretRef: {name: narrowcast-keys}
        env:
          - {name: PROTOCOL, value: v2}
          - {name: AWS_REGION, value: us-east-1}
          - {name: NARROWCAST_STORE, value: "s3://your-bucket/narrowcast"}
          - {name: NARROWCAST_PRELOAD, value: minilm}
        resources:
          requests: {cpu: "2", memory: 4Gi}
          limits: {cpu: "2", memory: 4Gi}
        securityContext:
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
        volumeMounts:
          - {name: data, mountPath: /data}
    volumes:
      - name: data
        emptyDir: {}
