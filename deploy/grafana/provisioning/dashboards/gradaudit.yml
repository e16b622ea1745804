apiVersion: 1
providers:
  - name: gradaudit
    type: file
    options:
      path: /etc/grafana/dashboards
