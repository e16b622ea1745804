PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt
DEMO := "$(BIN)/gradaudit" exec -- "$(BIN)/python" examples/one_device.py
BENCH := "$(BIN)/python" benchmarks/overhead/run.py

.PHONY: demo test test-slow test-gpu lint bench bench-quick bench-gpu bench-auditor bench-pages
.PHONY: bench-check test-library picture reference dashboard bytecode style types

demo: $(VENV)/.with-torch
	$(DEMO)
	"$(BIN)/gradaudit" show latest

# A file's tests stay on one worker, so that a job that they share is launched once. Tests often wait
# for other processes, so two cores take three workers.
test: bytecode
	PYTHONPATH="$(CURDIR)/tests/quick_start" \
		"$(BIN)/pytest" -n 3 --dist loadfile --no-loadscope-reorder

test-slow: bytecode
	$(INSTALL) trl peft scikit-learn gymnasium skorch stable-baselines3
	$(INSTALL) sentence-transformers torch-geometric diffusers nbclient ipykernel
	$(INSTALL) --no-deps megatron-core triton
	$(INSTALL) deepspeed || echo 'DeepSpeed does not install here, so its tests are skipped.'
	"$(BIN)/pytest" -n 2 -m slow
	SLOW_DEVICE=1 "$(BIN)/pytest" -n 2 $(addprefix tests/agent/,capsule confirm detectors diagnose policy)
	"$(BIN)/pytest" tests/slow

# LIBRARY=accelerate runs that library's tests.
test-library: bytecode
	$(INSTALL) skorch accelerate pandas flaky parameterized
	"$(BIN)/python" scripts/run_library_suite.py $(or $(LIBRARY),skorch)

test-gpu: bytecode
	"$(BIN)/python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	"$(BIN)/pytest" tests/agent/backends/test_cuda.py tests/agent/loop/test_accelerator_path.py \
		tests/agent/diagnose/test_kernels.py
	"$(BIN)/gradaudit" doctor

lint: style types

types: $(VENV)/.with-dev
	"$(BIN)/mypy"

style: $(VENV)/.with-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/lint-imports"
	scripts/check_stubs.sh

bench: bytecode
	[ -d .venv-msprobe ] || "$(BIN)/python" -m pip install --quiet --target .venv-msprobe \
		--no-deps --requirement benchmarks/overhead/msprobe.txt
	$(BENCH) --msprobe .venv-msprobe

bench-quick: bytecode
	$(BENCH) --quick

bench-gpu: bytecode
	$(INSTALL) peft
	"$(BIN)/python" benchmarks/gpu/run.py

bench-check: bytecode
	"$(BIN)/python" benchmarks/check/run.py

bench-auditor: $(VENV)/.with-dev
	"$(BIN)/python" benchmarks/auditor/run.py

bench-pages: $(VENV)/.with-dev
	"$(BIN)/python" benchmarks/auditor/pages.py

picture: $(VENV)/.with-dev
	$(DEMO)
	"$(BIN)/python" scripts/draw_incident.py docs/incident.svg
	PYTHONPATH=tests "$(BIN)/python" scripts/draw_heat_map.py docs/heat-map.png

reference: $(VENV)/.with-dev
	"$(BIN)/python" scripts/write_reference.py docs/reference.md

dashboard: $(VENV)/.with-dev
	"$(BIN)/python" deploy/grafana/generate.py deploy/grafana/dashboards/gradaudit.json

# An editable install has none, and under PYTHONDONTWRITEBYTECODE each rank would compile anew.
bytecode: $(VENV)/.with-dev
	"$(BIN)/python" -m compileall -q agent auditor cli protos

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# numpy only keeps torch from warning that it is absent.
$(VENV)/.with-torch: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[torch]' numpy
	touch $@

$(VENV)/.with-dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.with-torch
