apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]

# The image that you built from the Dockerfile and pushed.
images:
  - name: narrowcast
    newName: registry.example.com/narrowcast
    newTag: 0.2.0

# Any setting can go here. Changing one rolls the replicas.
configMapGenerator:
  - name: narrowcast-settings
    literals:
      - NARROWCAST_STORE=s3://your-bucket/narrowcast
      - AWS_REGION=us-east-1
      # The first replica fetches these, and the others find them in the bucket. None takes traffic before they answer.
      - NARROWCAST_MODEL=minilm=hf://Xenova/all-MiniLM-L6-v2
      - NARROWCAST_PRECISION=int8
