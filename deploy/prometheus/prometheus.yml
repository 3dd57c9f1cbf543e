# For docker-compose.yml. Every worker is a target: each series comes from only one of them.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - /etc/prometheus/rules.yml

scrape_configs:
  - job_name: armstream
    authorization:
      credentials_file: /run/secrets/armstream-token
    static_configs:
      - targets: ["worker-1:6066", "worker-2:6066"]
