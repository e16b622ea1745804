# For the Prometheus Operator. The Service's name becomes the `job` that the rules select.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gradaudit
  namespace: gradaudit
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gradaudit}
  endpoints:
    - port: metrics
      interval: 15s
      scheme: https
      tlsConfig:
        serverName: auditor
        ca:
          secret: {name: gradaudit, key: ca.crt}
      authorization:
        credentials: {name: gradaudit, key: read-token}
