# Each target makes the virtual environment that it needs. For another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FUZZ_SECONDS ?= 1200

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CORE := $(wildcard torch_tfrecord/native/src/*)

.PHONY: demo test lint bench fuzz dist

demo: $(VENV)/.package
	$(BIN)/python examples/train_cifar10.py

test: lint
	$(BIN)/python -m tests.fuzz --seconds 60 --seed 0
	TORCH_TFRECORD_BACKEND=native $(BIN)/pytest -q -n 2 -m "not slow"
	TORCH_TFRECORD_BACKEND=reference $(BIN)/pytest -q -n 2 -m "not slow"
	TORCH_TFRECORD_BACKEND=native $(BIN)/pytest -q -m slow

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS)

dist: $(VENV)/.tools
	$(BIN)/python -m build

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	touch $@

$(VENV)/.package: $(VENV)/.torch setup.cfg setup.py $(CORE)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(VENV)/.package
	$(INSTALL) $(TORCH) -r $<
	touch $@

$(VENV)/.peers: benchmarks/requirements.txt | $(VENV)/.package
	$(INSTALL) $(TORCH) -r $<
	touch $@
