PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Compiling every installed module takes longer than installing it, and most are never imported.
INSTALL = $(BIN)/pip install -q --no-compile -c constraints.txt
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-bounds lint bench

run: $(VENV)/.runtime
	$(BIN)/python examples/quickstart.py

test: lint
	$(PYTEST)

test-all: lint $(VENV)/.dev-all
	$(PYTEST) -m ""

# The quick tests again, on the oldest libraries that pyproject.toml admits.
# They get their own environment, because what test-all installs needs newer ones.
test-bounds: BIN := $(VENV)/oldest/bin
test-bounds:
	$(PYTHON) -m venv $(VENV)/oldest
	$(INSTALL) -e '.[dev]'
	$(BIN)/pip install -q --no-compile --no-deps -r tests/oldest.txt
	$(PYTEST)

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

$(VENV)/.dev $(VENV)/.dev-all: $(VENV)/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[$*]'
	touch $@
