# Each target first installs what it needs into .venv. Any `python3` from 3.9 on is the only prerequisite:
# the version in .python-version is found or downloaded. `make PYTHON=python3.15 ...` selects another.
PYTHON ?=
BIN := .venv/bin
VENV := .venv/pyvenv.cfg
INSTALLED := .venv/.installed
# Inside this directory, a pyenv shim fails unless it has the version in .python-version.
SYSTEM_PYTHON = $(shell cd / && python3 -c 'import sys; print(sys.executable)')
BOOTSTRAP = "$(or $(PYTHON),$(SYSTEM_PYTHON),$(error No python3 on PATH. Install Python 3.9 or newer))" scripts/bootstrap.py

.PHONY: help schemas demo dev test test-slow test-browser lint bench chaos reference lock FORCE

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: $(INSTALLED) ## Deliver sample events through real Kafka and PostgreSQL
	@$(BIN)/tidings demo

dev: $(INSTALLED) ## Leave the whole stack running
	@$(BIN)/tidings dev

test: $(INSTALLED) ## Run the tests
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-slow: $(INSTALLED) ## Run the tests that take too long for `make test`
	$(BIN)/pytest -m slow

test-browser: $(INSTALLED) ## Drive the dashboard in the `chromium` on PATH
	$(BIN)/pytest -m browser tests/integration/dashboard

lint: $(INSTALLED) ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: $(INSTALLED) ## Regenerate schemas/ from the models
	$(BIN)/python -m tidings.api.schema_export schemas

bench: $(INSTALLED) ## Run the benchmarks
	$(BIN)/python -m tests.bench

chaos: $(INSTALLED) ## Run the long fault suite
	$(BIN)/python -m tests.chaos

reference: $(INSTALLED) ## Update docs/reference/generated.md from the code
	$(BIN)/python docs/generate_reference.py

lock: $(VENV) ## Update requirements.lock from pyproject.toml
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.14 \
		--no-annotate --custom-compile-command "make lock" -o requirements.lock

$(VENV): FORCE
	@$(BOOTSTRAP) create $(if $(PYTHON),--this-python)

$(INSTALLED): requirements.lock pyproject.toml $(VENV)
	@$(BOOTSTRAP) install $(if $(PYTHON),--this-python)
	@touch $@
