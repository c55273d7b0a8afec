PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Compiling every installed module takes longer than installing it, and most are never imported.
INSTALL := $(BIN)/pip install -q --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint bench

run: $(VENV)/.runtime
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/pytest bench

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(INSTALL) -e '.[dev]'
	touch $@
