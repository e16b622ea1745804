global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # The rules and the dashboard select the auditors by this job's name.
  - job_name: gradaudit
    # Off loopback, a scrape needs TLS and the reading token.
    scheme: https
    tls_config:
      ca_file: /run/secrets/ca.crt
    authorization:
      credentials_file: /run/secrets/read-token
    static_configs:
      - targets: ["auditor:9470"]
