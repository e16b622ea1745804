#!/usr/bin/env bash
# Prints the alert rules as the Prometheus Operator takes them.
set -euo pipefail
cat <<'HEAD'
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gradaudit
  namespace: gradaudit
spec:
HEAD
sed 's/^./  &/' "$(dirname "$0")/../../prometheus/rules.yml"
