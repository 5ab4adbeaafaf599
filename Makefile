PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: setup demo test test-slow test-floors lint format docs bench bench-accuracy gpu-check wheels

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[qm9,dev]'
	@# On all cores, unlike pip. Like pip, it ignores the files of other Python versions that packages ship.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib pseudosig_cli plugins || true
	touch $@

demo: $(READY)
	$(BIN)/pseudosig train --labeled qm9-sample --label-fraction 0.1 --test 0.1 --time-limit 35s -o runs/demo --overwrite
	$(BIN)/pseudosig pseudolabel runs/demo runs/demo/test.h5 -o runs/demo/predicted.csv --overwrite
	$(BIN)/pseudosig evaluate runs/demo --report runs/demo/report.html --overwrite

# The test networks are small, so one process per core is faster than threads. Tests that start threads must not spin.
PYTEST_ENV := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
PYTEST_FLAGS := --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)
	$(PYTEST_ENV) $(BIN)/pytest $(PYTEST_FLAGS) -m 'not slow'

test-slow: $(READY)
	$(PYTEST_ENV) $(BIN)/pytest $(PYTEST_FLAGS) -m slow

# A separate environment with every dependency pinned to its lower bound in pyproject.toml.
FLOORS ?= .venv/floors

$(FLOORS)/ready: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(FLOORS)/constraints.txt
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint $(FLOORS)/constraints.txt --editable '.[qm9,dev]'
	touch $@

test-floors: $(FLOORS)/ready
	$(PYTEST_ENV) $(FLOORS)/bin/pytest $(PYTEST_FLAGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

docs: $(READY)
	$(BIN)/python scripts/make_settings_page.py
	$(BIN)/python -m benchmarks.page

# The libraries that the benchmarks compare with stay out of the environment and its pins.
PEERS ?= .venv/peers
INSTALL_PEERS := $(BIN)/pip install --quiet --no-deps --upgrade

$(PEERS)/ready: benchmarks/peers/requirements.txt | $(READY)
	$(INSTALL_PEERS) --target $(@D) --requirement $<
	touch $@

$(PEERS)/chemprop-packages/ready: benchmarks/peers/requirements-chemprop.txt | $(PEERS)/ready
	$(INSTALL_PEERS) --target $(@D) --requirement $<
	touch $@

bench: $(READY) $(PEERS)/ready
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks --json docs/speed-cpu.json
	$(BIN)/python -m benchmarks.page

# For example: make bench-accuracy OPTIONS='--cases esol --seeds 0 --data DIRECTORY'
bench-accuracy: $(READY) $(PEERS)/chemprop-packages/ready
	$(BIN)/python -m benchmarks.accuracy.suite --peers $(PEERS) $(OPTIONS)

# On a machine with its own torch, and pseudosig installed there: make gpu-check GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python

gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(READY))
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	$(GPU_PYTHON) -m pytest tests/gpu
	$(GPU_PYTHON) -m benchmarks --device cuda --json bench-cuda.json

# For a Linux GPU machine with Python 3.12, torch, PyG, SciPy and numba, but no network. There:
#   pip install --no-index --no-deps wheels/*.whl && make gpu-check GPU_PYTHON=python
OFFLINE := --quiet --dest wheels --only-binary :all: --python-version 3.12 \
	--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64

wheels: $(READY)
	rm -rf wheels
	$(BIN)/pip download $(OFFLINE) pydantic cffi platformdirs threadpoolctl
	$(BIN)/pip download $(OFFLINE) --no-deps ase tblite
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir wheels .
