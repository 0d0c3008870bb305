apiVersion: 1
providers:
  - name: narrowcast
    type: file
    options: {path: /etc/grafana/dashboards}
