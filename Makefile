# Each target makes the virtual environment that it needs. For another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TORCHVISION ?= torchvision==0.29.1
# The oldest torch and NumPy have no build for Python 3.13 or later, so name an older one there.
OLDEST_PYTHON ?= $(PYTHON)
# The newest Python with a CPU build of torch on conda-forge, and a torch whose ARM64 wheel has no CUDA.
NEWEST_PACKAGES ?= python=3.14 pytorch-cpu=2.10
ARM64_TORCH ?= torch==2.9.1
CONDA ?= micromamba
DIST ?= dist
FUZZ_SECONDS ?= 1200
WORKERS ?= 2

# Python compiles what the tests import, once. That is much less than pip would compile.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
BIN := $(VENV)/bin
INSTALL := $(BIN)/python $(PIP_INSTALL)
MACHINE := $(shell uname -m)
CORE := $(wildcard torch_tfrecord/native/src/*)
OLDEST := $(VENV)-oldest
NEWEST := $(VENV)-newest
ARM64 := $(VENV)-arm64
ARM64_PYTHON := $(ARM64)/bin/arm64-python
ARM64_INSTALL := $(INSTALL) --target $(ARM64)/lib/python3.14/site-packages
ARM64_WHEELS := --only-binary :all: --python-version 3.14 $(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28)
RELEASE := $(VENV)-release
TFX := $(VENV)-tfx
# Every lower bound in setup.cfg, those of the extras too, as an exact version.
LOWER_BOUNDS := $(shell grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' setup.cfg | sed 's/>=/==/')
RUNNERS := $(shell grep -E '^(aiohttp|hypothesis|psutil|pytest)' requirements-dev.txt)
# $(call need,PROGRAM,WHERE IT COMES FROM)
need = @command -v $(1) >/dev/null || { echo "This target needs $(1): $(2)." >&2; exit 1; }
# $(call from_conda,PACKAGES) makes the environment in the target's folder anew.
define from_conda
$(call need,$(CONDA),it fetches packages from conda-forge. CONDA=mamba or CONDA=conda names another installer)
rm -rf $(@D)
$(CONDA) create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge pip $(1)
endef

PYTEST := -m pytest -q -n $(WORKERS)
# The tests of all code that calls the C core: only they can differ on the reference back end.
CORE_TESTS := $(addprefix tests/,native order reading storage index features formats stages tensors writing cli \
	pytorch/test_threads.py pytorch/test_properties.py)
# Less those about stores and shared memory, whose code does not call it.
CORE_TESTS += $(patsubst %,--ignore=tests/%.py,storage/test_patterns storage/test_reading_ahead storage/test_remote \
	storage/test_secrets index/test_stores writing/test_object_stores writing/test_other_stores \
	tensors/test_transport)
ARM64_TESTS := tests/native tests/fuzz

.PHONY: demo environments test test-all test-reference test-oldest test-newest test-arm64 test-slow test-sanitizers \
	lint docs bench fuzz dist

demo: $(VENV)/.package
	$(BIN)/python examples/train_cifar10.py

environments: $(VENV)/.tools $(OLDEST)/.package $(NEWEST)/.package $(ARM64)/.tools $(RELEASE)/.tools

test: lint
	TORCH_TFRECORD_BACKEND=native $(BIN)/python $(PYTEST) --dist worksteal -m "not slow"

test-all: test docs test-reference test-oldest test-newest test-arm64 test-sanitizers test-slow

test-reference: $(VENV)/.tools
	TORCH_TFRECORD_BACKEND=reference $(BIN)/python $(PYTEST) --dist worksteal -m "not slow" --few-cases $(CORE_TESTS)

# Tests that need TensorFlow or another test-only package skip here.
test-oldest: $(OLDEST)/.package
	TORCH_TFRECORD_BACKEND=native $(OLDEST)/bin/python $(PYTEST) --dist worksteal -m "not slow" --few-cases

test-newest: $(NEWEST)/.package
	TORCH_TFRECORD_BACKEND=native $(NEWEST)/bin/python $(PYTEST) --dist worksteal -m "not slow" --few-cases

# The tests of the C core in an emulated ARM64 Python. Its portable path differs in the checksum alone.
test-arm64: $(ARM64)/.package
	TORCH_TFRECORD_BACKEND=native $(ARM64_PYTHON) $(PYTEST) --dist worksteal -m "not slow" --few-cases $(ARM64_TESTS)
	TORCH_TFRECORD_BACKEND=native TORCH_TFRECORD_CPU=portable $(ARM64_PYTHON) -m pytest -q tests/native/test_framing.py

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

docs: $(VENV)/.tools
	$(BIN)/mkdocs build --strict

# tfx-bsl has builds for few platforms. Where it does not install, the benchmark says that it is left out.
bench: $(VENV)/.peers
	-$(MAKE) $(TFX)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz --threads --seconds 120

# The wheel is built from the sdist. auditwheel refuses one that has no C core, or that needs a later glibc than 2.17.
# LDSHARED keeps the path of the build environment out of the core, which both its Python and its gcc would put in.
dist: export PATH := $(abspath $(RELEASE))/bin:$(PATH)
dist: $(RELEASE)/.tools
	rm -rf $(RELEASE)/built $(DIST)/torch_tfrecord-*
	LDSHARED="gcc -shared -pthread -specs=builtin.specs" $(RELEASE)/bin/python -m build --outdir $(RELEASE)/built
	$(RELEASE)/bin/auditwheel repair --plat manylinux_2_17_$(MACHINE) --only-plat --wheel-dir $(DIST) $(RELEASE)/built/*.whl
	cp $(RELEASE)/built/*.tar.gz $(DIST)
	$(RELEASE)/bin/twine check --strict $(DIST)/torch_tfrecord-*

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

# With no compiler, the core that the first environment built stays. So it runs on a later Python, as a wheel's does.
$(NEWEST)/.package: requirements-dev.txt Makefile setup.cfg | $(VENV)/.package
	$(call from_conda,$(NEWEST_PACKAGES))
	$(NEWEST)/bin/python $(PIP_INSTALL) $(RUNNERS) crcmod
	CC=false $(NEWEST)/bin/python $(PIP_INSTALL) --editable .
	touch $@

# gcc with the headers and libraries of glibc 2.17. Python is the oldest that the wheel serves: the headers of some
# later ones leave out counts of references that it needs.
$(RELEASE)/.tools: Makefile
	$(call from_conda,python=3.11 gcc=12 sysroot_linux-$(MACHINE:x86_64=64)=2.17)
	$(RELEASE)/bin/python $(PIP_INSTALL) auditwheel==6.8.2 build==1.6.1 patchelf twine==7.0.0
	touch $@

# pip would take minutes under qemu, so this machine's runs. It would add the packages that torch needs on this machine.
$(ARM64)/.tools: export CONDA_SUBDIR := linux-aarch64
$(ARM64)/.tools: requirements-dev.txt Makefile tests/native/arm64-python | $(VENV)/.torch
	$(call need,qemu-aarch64,Debian has it in qemu-user)
	$(call need,aarch64-linux-gnu-gcc,Debian has it in gcc-aarch64-linux-gnu and its headers in libc6-dev-arm64-cross)
	$(call from_conda,python=3.14)
	install tests/native/arm64-python $(ARM64_PYTHON)
	$(ARM64_INSTALL) $(ARM64_WHEELS) --no-deps $(ARM64_TORCH)
	$(ARM64_INSTALL) $(ARM64_WHEELS) $(RUNNERS) filelock fsspec isal numpy pillow protobuf setuptools sympy tqdm
	$(ARM64_INSTALL) crcmod
	touch $@

# Beside the other core, under a name that only this Python looks for, and prefers.
$(ARM64)/.package: $(ARM64)/.tools setup.py $(CORE)
	rm -rf $(ARM64)/built
	CC=aarch64-linux-gnu-gcc $(ARM64_PYTHON) setup.py --quiet build_ext --build-temp $(ARM64)/built --build-lib $(ARM64)/built
	cp $(ARM64)/built/torch_tfrecord/native/_core.abi3.so torch_tfrecord/native/_core.cpython-314-aarch64-linux-gnu.so
	touch $@
