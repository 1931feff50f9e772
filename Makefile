# Each target sets up .venv first. PYTHON must be 3.11 or newer.
PYTHON ?= python3
CPU_TORCH ?= torch==2.13.0 --extra-index-url https://download.pytorch.org/whl/cpu
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/graftlm demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On Linux, torch's usual build brings several GB of CUDA libraries, which only a GPU can use.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! $(BIN)/pip show -q torch 2>/dev/null; then \
		$(BIN)/pip install -q --no-deps --retries 1 $(CPU_TORCH); \
	fi
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
