# Each target sets up .venv first. PYTHON must be 3.11 or newer.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OUT ?= build/gpu
DEVICE ?= cuda
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all gpu docs lint

demo: .venv/installed
	$(BIN)/graftlm demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

# The slow tests use browsers, emulators, clusters and real models, or start and kill processes.
# They also have the rarer families and methods.
test-all: test
	$(PYTEST) -m slow

# PARTS="tests growth-gpt2" runs only those.
gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py "$(OUT)" $(PARTS) --device $(DEVICE)

docs: .venv/installed-dev
	$(BIN)/python docs/make_reference.py
	$(BIN)/python benchmarks/tables.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On Linux, torch's usual build brings several GB of CUDA libraries, which only a GPU can use.
# uv knows where the CPU build is. If that is out of reach, which is no error, pip takes the build that its own index has.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! $(BIN)/pip show -q torch 2>/dev/null; then \
		{ $(BIN)/pip install -q 'uv>=0.8' && $(BIN)/uv pip install -q --python $(BIN)/python --no-deps --torch-backend cpu $(TORCH) 2>/dev/null; } \
			|| $(BIN)/pip install -q --no-deps $(TORCH); \
	fi
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
