#!/usr/bin/env bash
# Regenerates the gRPC stubs. The old generator is deliberate: its output loads on every protobuf
# release that we support, and a current one's loads on the newest alone.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=.venv-protoc
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
fi
PATH="$PWD/$tools/bin:$PATH" python -W ignore -m grpc_tools.protoc -I protos \
  --python_out=protos --grpc_python_out=protos \
  --mypy_out=quiet:protos --mypy_grpc_out=quiet:protos \
  protos/gradaudit_protos/v1/*.proto
