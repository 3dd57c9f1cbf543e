apiVersion: 1
providers:
  - name: armstream
    type: file
    options:
      path: /var/lib/grafana/dashboards
