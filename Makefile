PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Three workers keep two cores busy. Torch threads that spin on the same cores would slow them all.
PARALLEL := -n 3 --dist worksteal
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

ON_OLDEST := $(PARALLEL) -m "not full or newest"
ON_NEWEST := $(PARALLEL) -m "(not full or newest) and not torchscript"
OLDEST_TORCH := 2.11.*
# The client's tests: all of them, and a short choice that leans on what changes between torches.
CLIENT_TESTS := tests/client tests/checks tests/local tests/compat tests/integrations \
	tests/kernels/test_conformance.py tests/kernels/test_cpu.py tests/end_to_end/test_demo.py \
	tests/end_to_end/test_distributed.py tests/end_to_end/test_host_process.py \
	tests/end_to_end/test_sweeps.py
CORE_TESTS := $(addprefix tests/client/test_,$(addsuffix .py,steps records mixed_precision \
	optimizers training_unchanged deferred_device))
SHORT_TESTS := $(CORE_TESTS) tests/end_to_end/test_demo.py \
	$(addprefix tests/client/test_,$(addsuffix .py,private_names compile copies_and_traces))

.PHONY: demo test test-quick test-newest test-torch newest-torch test-full test-gpu bytecode lint format clean

demo: $(VENV)/.demo
	$(BIN)/layerwatch demo

test: bytecode
	$(PARALLEL_PYTEST)

# For use while editing.
test-quick: bytecode
	$(PARALLEL_PYTEST) -q $(CORE_TESTS) tests/proto tests/checks/test_nan_guard.py

test-newest: bytecode newest-torch
	OMP_NUM_THREADS=1 $(VENV)-newest/bin/pytest $(ON_NEWEST) $(SHORT_TESTS)

test-torch: bytecode newest-torch $(VENV)-oldest/.dev
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/pytest $(ON_OLDEST) $(CLIENT_TESTS)
	OMP_NUM_THREADS=1 $(VENV)-newest/bin/pytest $(ON_NEWEST) $(CLIENT_TESTS)

# Adds the soaks and the large matrices.
test-full: bytecode
	$(PARALLEL_PYTEST) -m ""

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile afresh.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q client server proto

lint: $(VENV)/.dev node_modules/.bin/biome
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/biome ci --error-on-warnings

format: $(VENV)/.dev node_modules/.bin/biome
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	node_modules/.bin/biome check --write

clean:
	rm -rf $(VENV) $(VENV)-newest $(VENV)-oldest build dist node_modules

node_modules/.bin/biome: package-lock.json
	npm ci --no-audit --no-fund
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, renewed when the requirements change.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

# Each other torch has an environment of its own. The newest is looked up every time.
newest-torch: $(VENV)/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-newest
	$(BIN)/uv pip install --quiet --python $(VENV)-newest --upgrade-package torch --editable ".[dev]"

$(VENV)-oldest/.dev: $(VENV)/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-oldest
	$(BIN)/uv pip install --quiet --python $(VENV)-oldest "torch==$(OLDEST_TORCH)" --editable ".[dev]"
	touch $@
