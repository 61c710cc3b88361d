PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install demo test coverage lint generate lock

install: $(READY)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "qpipe needs Python 3.11 to 3.13: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Without bytecode, importing the toolchain takes twice as long.
$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --requirements requirements.lock --editable .
	$(BIN)/python -m compileall -q qpipe
	@touch $@

demo: $(READY)
	$(BIN)/qpipe build recipes/digits/digits.yaml

test: $(READY)
	$(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

coverage: $(READY)
	$(BIN)/coverage erase
	$(BIN)/coverage run --module pytest --numprocesses auto --slow $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(READY)
	$(BIN)/python -m tests.generated

lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate pyproject.toml --output-file requirements.lock
