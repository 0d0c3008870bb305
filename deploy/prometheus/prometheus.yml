global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: narrowcast
    authorization: {credentials_file: /keys/infer-key}  # The servers make it: see --keys-dir.
    static_configs:
      # The replicas exist only in the profile "cluster". A target that was never up raises no alert.
      - targets: ["narrowcast:8000", "replica-1:8000", "replica-2:8000"]
