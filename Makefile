PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto

.PHONY: demo test lint bench gpu gpu-path oclgrind subgroups system-pocl

demo: $(VENV)/.device
	$(BIN)/ckw demo

test: $(VENV)/.with-test $(VENV)/.device
	$(PYTEST)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY="writer fusion" picks benchmarks. Peers are optional: $(BIN)/pip install -e '.[peers]'.
# A BLAS that is pinned to an older CPU would make NumPy an unfairly slow peer.
bench: $(VENV)/.with-plots $(VENV)/.device
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

# On a machine with a GPU: the tests on each of its paths, and then the table on the most specific.
gpu: $(VENV)/.with-test $(VENV)/.device
	$(BIN)/python -c "import ckw, sys; sys.exit('no GPU was found' if ckw.context().is_cpu else 0)"
	for paths in gpu subgroups nvidia; do CKW_PATHS=$$paths $(BIN)/python -m pytest -q -n 4 || exit; done
	CKW_PATHS=nvidia,subgroups $(BIN)/python -m benchmarks suite ops writer

# The code shapes for GPUs, on whatever device there is.
gpu-path: $(VENV)/.with-test $(VENV)/.device
	CKW_PATHS=gpu $(PYTEST) -m "not slow"

# Needs micromamba. conda-forge's PoCL is the only CPU driver with sub-groups.
POCL7 := $(abspath $(VENV))/pocl7
subgroups: $(VENV)/.with-test $(POCL7)
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors $(BIN)/python -c "import ckw; assert ckw.Context(paths='subgroups').target.subgroups"
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors CKW_PATHS=subgroups $(PYTEST) -m memory tests/writer tests/fusion
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors $(PYTEST) tests/cl/test_export.py -k barrier

$(POCL7):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge "pocl-cpu>=7"

# Needs Debian's oclgrind. The second run passes only if a planted race fails.
OCLGRIND_LIBRARY ?= /usr/lib/oclgrind/liboclgrind-rt-icd.so
OCLGRIND := OCL_ICD_VENDORS=$(abspath $(VENV))/oclgrind PYOPENCL_CTX=Oclgrind OCLGRIND_DATA_RACES=1 PYOPENCL_NO_CACHE=1
oclgrind: $(VENV)/.with-test
	mkdir -p $(VENV)/oclgrind
	echo $(OCLGRIND_LIBRARY) > $(VENV)/oclgrind/oclgrind.icd
	$(OCLGRIND) $(BIN)/python -m pytest -q tests/planted_race.py | grep "Oclgrind reported"
	$(OCLGRIND) $(PYTEST) -m memory

# Needs Debian's pocl-opencl-icd. The system's drivers come before the embedded one.
system-pocl: $(VENV)/.with-test
	OCL_ICD_VENDORS=/etc/OpenCL/vendors $(PYTEST) -m "not slow"

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(VENV)/.device: $(VENV)/.base
	$(BIN)/python scripts/ensure_device.py
	touch $@
