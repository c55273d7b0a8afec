PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# What `make bench` times: a folder in bench/shapes. ARGS has more options for pytest.
SHAPE ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),qwen3-0.6b,opt-125m)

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
	$(BIN)/pytest --pyargs stepgraph.benchmarks.suites --stepgraph-model bench/shapes/$(SHAPE) \
		--stepgraph-engine '{"load_format": "dummy", "skip_tokenizer_init": true, "max_model_len": 2048}' $(ARGS)

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev $(VENV)/.dev-all: $(VENV)/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[$*]'
	touch $@
