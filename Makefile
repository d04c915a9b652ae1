# Each target makes the virtual environment that it needs. For another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TORCHVISION ?= torchvision==0.29.1
# The oldest torch and NumPy have no build for Python 3.13 or later, so name an older one there.
OLDEST_PYTHON ?= $(PYTHON)
FUZZ_SECONDS ?= 1200
WORKERS ?= 2

# Python compiles what the tests import, once. That is much less than pip would compile.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
BIN := $(VENV)/bin
INSTALL := $(BIN)/python $(PIP_INSTALL)
CORE := $(wildcard torch_tfrecord/native/src/*)
OLDEST := $(VENV)-oldest
TFX := $(VENV)-tfx
# Every lower bound in setup.cfg, those of the extras too, as an exact version.
LOWER_BOUNDS := $(shell grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' setup.cfg | sed 's/>=/==/')
RUNNERS := $(shell grep -E '^(aiohttp|hypothesis|psutil|pytest)' requirements-dev.txt)

PYTEST := -m pytest -q -n $(WORKERS)
# The tests of all code that calls the C core: only they can differ on the reference back end.
CORE_TESTS := $(addprefix tests/,native order reading storage index features formats stages tensors writing cli \
	pytorch/test_threads.py pytorch/test_properties.py)
# Less those about stores and shared memory, whose code does not call it.
CORE_TESTS += $(patsubst %,--ignore=tests/%.py,storage/test_patterns storage/test_reading_ahead storage/test_remote \
	storage/test_secrets index/test_stores writing/test_object_stores writing/test_other_stores \
	tensors/test_transport)

.PHONY: demo environments test test-all test-reference test-oldest test-slow test-sanitizers lint bench fuzz dist

demo: $(VENV)/.package
	$(BIN)/python examples/train_cifar10.py

environments: $(VENV)/.tools $(OLDEST)/.package

test: lint
	TORCH_TFRECORD_BACKEND=native $(BIN)/python $(PYTEST) --dist worksteal -m "not slow"

test-all: test test-reference test-oldest test-sanitizers test-slow

test-reference: $(VENV)/.tools
	TORCH_TFRECORD_BACKEND=reference $(BIN)/python $(PYTEST) --dist worksteal -m "not slow" --few-cases $(CORE_TESTS)

# Tests that need TensorFlow or another test-only package skip here.
test-oldest: $(OLDEST)/.package
	TORCH_TFRECORD_BACKEND=native $(OLDEST)/bin/python $(PYTEST) --dist worksteal -m "not slow" --few-cases

test-sanitizers: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz --threads --seconds 10 --seed 0 & races=$$!; \
	$(BIN)/python -m tests.fuzz --seconds 60 --seed 0; fuzzed=$$?; wait $$races && exit $$fuzzed

test-slow: $(VENV)/.tools
	TORCH_TFRECORD_BACKEND=native $(BIN)/python $(PYTEST) --dist loadfile -m slow

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# tfx-bsl has builds for few platforms. Where it does not install, the benchmark says that it is left out.
bench: $(VENV)/.peers
	-$(MAKE) $(TFX)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz --threads --seconds 120

dist: $(VENV)/.tools
	$(BIN)/python -m build

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	touch $@

$(VENV)/.package: $(VENV)/.torch setup.cfg setup.py $(CORE)
	$(INSTALL) --editable .
	touch $@

# torchvision would replace torch with the one that it was built for. Its transforms work with any.
$(VENV)/.tools: requirements-dev.txt Makefile | $(VENV)/.package
	$(INSTALL) $(TORCH) -r $<
	$(INSTALL) --no-deps $(TORCHVISION)
	$(BIN)/python -m tests.vision
	touch $@

$(VENV)/.peers: benchmarks/requirements.txt | $(VENV)/.package
	$(INSTALL) $(TORCH) -r $<
	touch $@

$(TFX)/.peers: benchmarks/requirements-tfx.txt
	$(PYTHON) -m venv $(TFX)
	$(TFX)/bin/python $(PIP_INSTALL) -r $<
	touch $@

$(OLDEST)/.package: requirements-dev.txt Makefile setup.cfg setup.py $(CORE)
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python $(PIP_INSTALL) $(LOWER_BOUNDS) $(RUNNERS) --editable .
	touch $@
