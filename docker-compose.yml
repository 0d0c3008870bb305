# docker compose up                          the service, on 127.0.0.1:8000
# docker compose --profile monitoring up     and Prometheus on 9090, Grafana on 3000
# docker compose --profile cluster up        and two replicas over SeaweedFS, behind nginx on 8080
# docker compose exec narrowcast cat /keys/api-key     the key that the first start made
name: narrowcast

x-confined: &confined
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]

x-narrowcast: &narrowcast
  <<: *confined
  build: .
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 35s

# Before Docker 28, hosts on the same network can reach a port that is published on 127.0.0.1, so there are always keys.
x-access: &access
  NARROWCAST_API_KEYS: ${NARROWCAST_API_KEYS:-}
  NARROWCAST_INFER_KEYS: ${NARROWCAST_INFER_KEYS:-}
  NARROWCAST_KEYS_DIR: /keys
  # Set NARROWCAST_MODEL to your own, or to nothing to start empty.
  NARROWCAST_MODEL: ${NARROWCAST_MODEL-minilm=hf://Xenova/all-MiniLM-L6-v2}
  NARROWCAST_PRECISION: ${NARROWCAST_PRECISION:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-replica: &replica
  <<: *narrowcast
  profiles: [cluster]
  networks: [default, store]
  depends_on:
    create-bucket: {condition: service_completed_successfully}
  environment:
    <<: *access
    NARROWCAST_STORE: s3://narrowcast/store
    AWS_ENDPOINT_URL: http://seaweedfs:8333
    AWS_ACCESS_KEY_ID: narrowcast
    AWS_SECRET_ACCESS_KEY: not-a-secret

services:
  narrowcast:
    <<: *narrowcast
    environment: *access
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data", "keys:/keys"]

  replica-1:
    <<: *replica
    volumes: ["replica-1-cache:/data", "keys:/keys"]

  replica-2:
    <<: *replica
    volumes: ["replica-2-cache:/data", "keys:/keys"]

  proxy:
    <<: *confined
    profiles: [cluster]
    image: nginx:1.31.1-alpine
    depends_on:
      replica-1: {condition: service_healthy}
      replica-2: {condition: service_healthy}
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./deploy/nginx/nginx.conf:/etc/nginx/nginx.conf:ro"]

  seaweedfs:
    <<: *confined
    profiles: [cluster]
    networks: [store]
    image: &seaweedfs chrislusf/seaweedfs:4.18
    command:
      - server
      - -s3
      - -s3.port.iceberg=0
      - -ip=seaweedfs
      - -ip.bind=0.0.0.0
      - -dir=/data
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: narrowcast
      AWS_SECRET_ACCESS_KEY: not-a-secret
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s
    volumes: ["bucket:/data"]

  create-bucket:
    profiles: [cluster]
    networks: [store]
    image: *seaweedfs
    depends_on:
      seaweedfs: {condition: service_healthy}
    entrypoint:
      - sh
      - -c
      - >-
        echo s3.bucket.list | weed shell -master=seaweedfs:9333 | grep -qw narrowcast ||
        echo s3.bucket.create -name narrowcast | weed shell -master=seaweedfs:9333

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    depends_on:
      narrowcast: {condition: service_started}
    group_add: ["10001"]  # The servers' group, which may read the inference key and not the full one.
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - keys:/keys:ro

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/narrowcast.json
      # Each of these would call grafana.com or Gravatar.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro

networks:
  # SeaweedFS has fixed keys, and ports that ask for none, so nothing outside may reach it.
  store: {internal: true}

volumes:
  data:
  keys:
  replica-1-cache:
  replica-2-cache:
  bucket:
  prometheus:
