PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt
DEMO := "$(BIN)/gradaudit" exec -- "$(BIN)/python" examples/one_device.py

.PHONY: demo test test-slow lint bench bench-auditor picture reference dashboard

demo: $(VENV)/.with-torch
	$(DEMO)
	"$(BIN)/gradaudit" show latest

test: $(VENV)/.with-dev
	"$(BIN)/pytest" -n 2

test-slow: $(VENV)/.with-dev
	$(INSTALL) trl peft scikit-learn gymnasium
	$(INSTALL) deepspeed || echo 'DeepSpeed does not install here, so its tests are skipped.'
	"$(BIN)/pytest" -n 2 -m slow
	"$(BIN)/pytest" tests/slow

lint: $(VENV)/.with-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	scripts/check_stubs.sh

bench: $(VENV)/.with-dev
	[ -d .venv-msprobe ] || "$(BIN)/python" -m pip install --quiet --target .venv-msprobe \
		--no-deps --requirement benchmarks/overhead/msprobe.txt
	"$(BIN)/python" benchmarks/overhead/run.py --msprobe .venv-msprobe

bench-auditor: $(VENV)/.with-dev
	"$(BIN)/python" benchmarks/auditor/run.py

picture: $(VENV)/.with-torch
	$(DEMO)
	"$(BIN)/python" scripts/draw_incident.py docs/incident.svg

reference: $(VENV)/.with-dev
	"$(BIN)/python" scripts/write_reference.py docs/reference.md

dashboard: $(VENV)/.with-dev
	"$(BIN)/python" deploy/grafana/generate.py deploy/grafana/dashboards/gradaudit.json

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# numpy only keeps torch from warning that it is absent.
$(VENV)/.with-torch: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[torch]' numpy
	touch $@

$(VENV)/.with-dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.with-torch
