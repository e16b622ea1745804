#!/usr/bin/env bash
# Fails when the gRPC stubs are not what the .proto files give. It leaves the current ones behind.
set -euo pipefail
cd "$(dirname "$0")/.."
before=$(cksum protos/gradaudit_protos/v1/*_pb2*)
scripts/generate_stubs.sh
if [ "$before" != "$(cksum protos/gradaudit_protos/v1/*_pb2*)" ]; then
  echo "The gRPC stubs were out of date and have been regenerated: commit them." >&2
  exit 1
fi
