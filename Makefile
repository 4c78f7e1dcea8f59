BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo install test test-slow lint benchmark faults

demo: install
	$(BIN)/headcount demo

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

lint: .venv/.installed-dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

benchmark: .venv/.installed-dev
	set -e; for name in counting service batch s3 reports_and_video training; do $(BIN)/python benchmarks/$$name.py; done
	$(BIN)/python benchmarks/live.py capacity
ifdef CROWD_DATASETS
	$(BIN)/python benchmarks/crossings.py speed
	set -e; for name in finetune adapt; do $(BIN)/python benchmarks/finetuning.py "$(CROWD_DATASETS)/mall" --command $$name; done
endif

faults: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m integration.cluster_scenarios
	PYTHONPATH=tests $(BIN)/python -m integration.fault_injection

node_modules/.installed: package.json
	npm install --silent --no-audit --no-fund
	@touch $@

.venv/.created: .python-version
	@PYTHON="$(PYTHON)" sh scripts/create_venv.sh
	@touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.created
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@$(BIN)/python -m compileall -q platform
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/.created
	@echo "Installing into .venv, with the test tools; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@$(BIN)/python -m compileall -q platform
	@touch $@ .venv/.installed
