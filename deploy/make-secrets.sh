#!/usr/bin/env bash
# Makes tokens, and a certificate for the names and addresses by which jobs reach the auditor.
# The authority's key is thrown away, so it can never sign anything else.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 FOLDER NAME_OR_ADDRESS..." >&2
  exit 2
fi
folder=$1
shift
names=DNS:auditor,DNS:localhost,IP:127.0.0.1
for name in "$@"; do
  if [[ $name =~ ^[0-9.]+$ || $name == *:* ]]; then
    names+=",IP:$name"
  else
    names+=",DNS:$name"
  fi
done

# The folder keeps others out. Its files must be readable by the containers' own users.
mkdir -m 700 "$folder"
cd "$folder"
trap 'rm -f ca.key ca.srl tls.csr' EXIT
for key in ca.key tls.key; do
  openssl ecparam -name prime256v1 -genkey -noout -out "$key"
done
openssl req -x509 -key ca.key -subj "/CN=gradaudit authority" -days 825 -out ca.crt \
  -addext keyUsage=critical,keyCertSign
openssl req -new -key tls.key -subj "/CN=gradaudit auditor" -out tls.csr
openssl x509 -req -in tls.csr -CA ca.crt -CAkey ca.key -CAcreateserial -days 825 -out tls.crt \
  -extfile <(printf 'subjectAltName=%s\nextendedKeyUsage=serverAuth\n' "$names")
for secret in report-token read-token grafana-password; do
  printf %s "$(openssl rand -hex 24)" > "$secret"
done
chmod 644 ca.crt tls.crt tls.key report-token read-token grafana-password
