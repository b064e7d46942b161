PYTHON ?= python3
VENV ?= .venv
# Packages are installed without bytecode, so the few modules in use must be able to save theirs.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
NATIVE := $(shell find csrc -type f)
CXX_SOURCES := $(NATIVE) $(shell find tests bench -name '*.cpp' -o -name '*.h' -o -name atomic)
# Without a GPU, the build in .venv has no use for the kernels. The tests compile their own.
GRADKEEL_CUDA ?= $(if $(shell command -v nvidia-smi),AUTO,OFF)

# Installed, these would change what transformers and accelerate do in all other tests.
WITH_PEERS := DS_ACCELERATOR=cpu PYTHONPATH=$(abspath $(VENV))/peers

.PHONY: demo dist check-dist docs environment test deepspeed peers bench convergence alerts faults graphs memory muon quality soak spikes lint format

demo: $(VENV)/.gradkeel
	$(BIN)/gradkeel demo $(ARGS)

environment: $(VENV)/.gradkeel $(VENV)/.dev

# tests/conftest.py sets the order. Idle OpenMP threads would spin on the other worker's core.
test: environment
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

deepspeed: environment $(VENV)/.peers
	$(WITH_PEERS) $(BIN)/pytest -m deepspeed tests/distributed $(ARGS)

peers: $(VENV)/.bench $(VENV)/.peers
	$(WITH_PEERS) $(BIN)/pytest bench -k beside --benchmark-quiet $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/pytest bench --benchmark-quiet $(ARGS)

convergence: $(VENV)/.bench
	$(BIN)/python bench/convergence.py $(ARGS)

alerts faults graphs memory muon quality soak spikes: $(VENV)/.bench
	$(BIN)/python -m bench.$@ $(ARGS)

# Every warning is an error, such as one about a broken link.
docs: environment $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# The wheel is built from the sdist. auditwheel gives it the oldest manylinux tag that it meets.
dist: $(VENV)/.dist
	rm -rf dist build/dist
	GRADKEEL_CUDA=AUTO $(BIN)/python -m build --outdir build/dist
	$(BIN)/auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist
	$(BIN)/twine check --strict dist/*

check-dist: dist
	scripts/check_dist.sh

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

$(VENV)/.build: requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/build.txt
	touch $@

$(VENV)/.dev: requirements/dev.txt $(VENV)/.build
	$(PIP) -r requirements/dev.txt
	touch $@

$(VENV)/.bench: requirements/bench.txt $(VENV)/.gradkeel $(VENV)/.dev
	$(PIP) -r requirements/bench.txt
	touch $@

$(VENV)/.docs: requirements/docs.txt $(VENV)/.dev
	$(PIP) -r requirements/docs.txt
	touch $@

$(VENV)/.dist: requirements/dist.txt $(VENV)/.build
	$(PIP) -r requirements/dist.txt
	touch $@

$(VENV)/.peers: requirements/peers.txt $(VENV)/.dev
	$(WITH_PEERS) $(PIP) --upgrade --no-build-isolation --no-deps --target $(VENV)/peers -r $<
	touch $@

$(VENV)/.gradkeel: pyproject.toml CMakeLists.txt cmake/cuda.cmake $(NATIVE) $(VENV)/.build
	GRADKEEL_CUDA=$(GRADKEEL_CUDA) $(PIP) --no-build-isolation --config-settings=build-dir=$(VENV)/build --editable .
	touch $@
