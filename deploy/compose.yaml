# Run deploy/make-secrets.sh first. docs/deployment.md has the steps.
name: gradaudit

services:
  auditor:
    image: gradaudit:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      GRADAUDIT_TLS_CERT: /run/secrets/tls.crt
      GRADAUDIT_TLS_KEY: /run/secrets/tls.key
      GRADAUDIT_TOKEN_FILE: /run/secrets/report-token
      GRADAUDIT_READ_TOKEN_FILE: /run/secrets/read-token
      GRADAUDIT_UI_URL: ${GRADAUDIT_UI_URL:-} # where people reach the pages, for alerts' links
    secrets: [tls.crt, tls.key, report-token, read-token]
    ports: ["7070:7070"]
    volumes: ["auditor:/data"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    ulimits:
      nofile: 65536 # one for each rank
    restart: unless-stopped

  pages:
    image: gradaudit:0.1.0
    pull_policy: never # the auditor's build makes it
    command: [ui, --auditor, "auditor:7070", --listen, "0.0.0.0:7071"]
    depends_on: [auditor]
    environment:
      GRADAUDIT_TLS_CA: /run/secrets/ca.crt
      GRADAUDIT_TLS_CERT: /run/secrets/tls.crt
      GRADAUDIT_TLS_KEY: /run/secrets/tls.key
      GRADAUDIT_READ_TOKEN_FILE: /run/secrets/read-token
      MPLCONFIGDIR: /tmp
    secrets: [ca.crt, tls.crt, tls.key, read-token]
    ports: ["7071:7071"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    secrets: [ca.crt, read-token]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.27.0
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./alertmanager:/etc/alertmanager:ro", "alertmanager:/alertmanager"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gradaudit.json
    secrets: [grafana-password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  ca.crt: {file: ./secrets/ca.crt}
  tls.crt: {file: ./secrets/tls.crt}
  tls.key: {file: ./secrets/tls.key}
  report-token: {file: ./secrets/report-token}
  read-token: {file: ./secrets/read-token}
  grafana-password: {file: ./secrets/grafana-password}

volumes:
  auditor:
  prometheus:
  alertmanager:
  grafana:
