global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: narrowcast
    # If the servers have keys, put one of NARROWCAST_INFER_KEYS in this file:
    # authorization: {credentials_file: /etc/prometheus/key}
    static_configs:
      # The replicas exist only in the profile "cluster". A target that was never up raises no alert.
      - targets: ["narrowcast:8000", "replica-1:8000", "replica-2:8000"]
