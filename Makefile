# Each target does its own set-up, in a virtual environment in this folder.
PYTHON ?= python3
VENV ?= .venv
# Another index for torch, such as PyTorch's own for its smaller CPU build.
TORCH_INDEX_URL ?=
# Open MPI's library, for `make test-open-mpi`. Debian has it in openmpi-bin.
OPEN_MPI ?= libmpi.so.40
WORKERS ?= 2
# Any text, by which `make test` chooses some of the slow tests to run too.
SLOW_SHARE ?=
# What `make test-lowest` runs: the paths on which each dependency is used most.
LOWEST_TESTS ?= tests/frontends/test_aten.py tests/frontends/test_architectures.py tests/live/test_prepare.py \
	tests/launch/test_lora.py tests/launch/test_formats.py tests/integration/test_released_plan.py \
	tests/launch/test_generation.py::test_every_way_of_generating
# For `make wheels`: the project's extras, and further packages.
EXTRAS ?= cuda13
ALSO ?=
REPORT ?= gpu-check.txt
PIP_FLAGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet $(PIP_FLAGS)
# Many tests start ranks, which import far faster from bytecode; and tests run side by side, so each takes one thread.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-full test-open-mpi test-lowest lint benchmark wheels gpu-check

demo: $(VENV)/.installed
	$(BIN)/shardwright train -n 2

test: $(VENV)/.installed-test
	$(PYTEST) $(if $(SLOW_SHARE),--slow-share=$(SLOW_SHARE))

test-full: $(VENV)/.installed-test
	$(PYTEST) -m "slow or not slow"

# Some tests call mpirun themselves, maybe as root and with more ranks than cores.
test-open-mpi: $(VENV)/.installed-test
	MPI4PY_LIBMPI=$(OPEN_MPI) OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
	$(PYTEST) tests/integration -m "not slow and not download"

# With the lowest version of each dependency that pyproject.toml allows.
test-lowest: $(VENV)/lowest/.installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(VENV)/lowest/bin/pytest --numprocesses $(WORKERS) --dist worksteal $(LOWEST_TESTS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-test
	$(BIN)/python benchmarks/compare.py

# All that an image with no network may lack, for this machine's Python and processor.
wheels: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --wheel-dir wheels ".[$(EXTRAS)]" $(ALSO)

# It installs nothing: PYTHON must have the project's dependencies, CuPy, pytest and a PyTorch for CUDA.
gpu-check:
	$(PYTHON) tools/gpu_check.py --output $(REPORT)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/lowest/.installed: pyproject.toml | $(BIN)/python
	$(PIP) uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable ".[finetune,trainer,trl,lightning,onnx]"
	$(BIN)/uv pip install --quiet --python $(@D) pytest pytest-timeout pytest-xdist hypothesis onnxruntime tensorboard
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(PIP) $(if $(TORCH_INDEX_URL),--index-url $(TORCH_INDEX_URL)) torch==2.13.0
	$(PIP) --editable ".[test,test-cuda]"
	touch $@
