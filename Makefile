PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Two workers whose torch threads spin on the same cores would slow each other many times over.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-full test-gpu bytecode lint format clean

demo: $(VENV)/.demo
	$(BIN)/layerwatch demo

test: bytecode
	$(PARALLEL_PYTEST)

# Adds the soaks and the large matrices.
test-full: bytecode
	$(PARALLEL_PYTEST) -m ""

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile afresh.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q client server proto

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, renewed when the requirements change.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
