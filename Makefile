PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto

# Where there is an embedded PoCL, this hides every other driver: the loader reads an empty folder in place of the system's.
ifeq ($(shell uname -sm),Linux x86_64)
EMBEDDED := env -u PYOPENCL_CTX -u OCL_ICD_FILENAMES OCL_ICD_VENDORS="$(abspath $(VENV))/no-drivers"
endif

.PHONY: demo test thorough lint bench gpu gpu-compilers gpu-path intel oclgrind pytorch subgroups system-pocl

demo: $(VENV)/.base
	$(BIN)/ckw demo

test: $(VENV)/.with-test | $(VENV)/no-drivers
	$(EMBEDDED) $(PYTEST) -m "not thorough"

thorough: $(VENV)/.with-test | $(VENV)/no-drivers
	$(EMBEDDED) $(PYTEST) -m thorough

# The back end for PyTorch. It downloads no model.
pytorch: $(VENV)/.with-test $(VENV)/.with-test-torch | $(VENV)/no-drivers
	$(EMBEDDED) $(PYTEST) tests/pytorch ckw/torch

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY="writer fusion" picks benchmarks. Peers are optional: $(BIN)/pip install -e '.[peers]'.
# A BLAS that is pinned to an older CPU would make NumPy an unfairly slow peer.
bench: $(VENV)/.with-plots | $(VENV)/no-drivers
	$(EMBEDDED) env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

# On a machine with a GPU: the tests on each of its paths, and then the tables on the most specific, into one report.
gpu: $(VENV)/.with-test
	$(BIN)/python scripts/gpu_report.py gpu-report.txt

# The code shapes for GPUs, on the device that `make test` uses, which plays a large GPU with memory of its own.
# Of the thorough tests, it takes those in which arrays travel between launches.
DRIVEN := tests/fusion/test_driving.py tests/fusion/test_driven_tools.py tests/fusion/test_on_host.py
gpu-path: $(VENV)/.with-test | $(VENV)/no-drivers
	CKW_PATHS=gpu $(EMBEDDED) $(PYTEST) -p tests.discrete -m "not slow and not thorough"
	CKW_PATHS=gpu $(EMBEDDED) $(PYTEST) -p tests.discrete -m "thorough and not slow" $(DRIVEN)

# Needs Debian's clang-15, libclc-15, rocm-device-libs, libigc1, libigdfcl1 and libigdgmm12. ONLY="matmul --on dg2" picks.
gpu-compilers: $(VENV)/.with-test $(VENV)/ocloc
	$(BIN)/python -m pytest -q tests/gpu_compilers/planted.py
	$(BIN)/python -m tests.gpu_compilers $(ONLY)

# Intel's compiler comes with its driver, which is only unpacked: installing it would add an OpenCL platform.
$(VENV)/ocloc: | $(VENV)/.base
	cd $(VENV) && apt-get download intel-opencl-icd && dpkg -x intel-opencl-icd_*.deb ocloc && rm intel-opencl-icd_*.deb

# Installs the `intel` extra, 830 MB under Intel's licence. That makes it the default CPU device of this environment.
INTEL := env -u PYOPENCL_CTX OCL_ICD_VENDORS="$(abspath $(VENV))/intel"
intel: $(VENV)/.with-test $(VENV)/.with-intel
	mkdir -p $(VENV)/intel
	echo $(abspath $(VENV))/lib/libintelocl.so > $(VENV)/intel/intel.icd
	$(INTEL) $(BIN)/python -c "import ckw; assert ckw.Context(paths='subgroups').target.subgroups"
	$(INTEL) $(PYTEST) -m "not slow and not thorough"
	$(INTEL) CKW_PATHS=subgroups $(PYTEST) -m "not slow and not thorough" tests/writer tests/fusion tests/ops

# Needs micromamba. conda-forge's PoCL is the only one with sub-groups.
POCL7 := $(abspath $(VENV))/pocl7
subgroups: $(VENV)/.with-test $(POCL7)
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors $(BIN)/python -c "import ckw; assert ckw.Context(paths='subgroups').target.subgroups"
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors CKW_PATHS=subgroups $(PYTEST) -m memory tests/writer tests/fusion
	OCL_ICD_VENDORS=$(POCL7)/etc/OpenCL/vendors $(PYTEST) tests/cl/test_export.py -k "barrier or sub_groups_of or runs_once"

$(POCL7):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge "pocl-cpu>=7"

# Needs Debian's oclgrind. The second run passes only if a planted race fails.
OCLGRIND_LIBRARY ?= /usr/lib/oclgrind/liboclgrind-rt-icd.so
OCLGRIND := OCL_ICD_VENDORS=$(abspath $(VENV))/oclgrind PYOPENCL_CTX=Oclgrind OCLGRIND_DATA_RACES=1 PYOPENCL_NO_CACHE=1
# It miscomputes the vectors of bits that masks optimise to.
OCLGRIND += OCLGRIND_BUILD_OPTIONS=-cl-opt-disable
oclgrind: $(VENV)/.with-test
	mkdir -p $(VENV)/oclgrind
	echo $(OCLGRIND_LIBRARY) > $(VENV)/oclgrind/oclgrind.icd
	$(OCLGRIND) $(BIN)/python -m pytest -q tests/planted_race.py | grep "Oclgrind reported"
	$(OCLGRIND) $(PYTEST) -m memory

# Needs Debian's pocl-opencl-icd. It is newer than the embedded PoCL, and so comes first.
SYSTEM_POCL := OCL_ICD_VENDORS="$(abspath $(VENV))/system-pocl"
system-pocl: $(VENV)/.with-test
	mkdir -p $(VENV)/system-pocl
	echo libpocl.so.2 > $(VENV)/system-pocl/pocl.icd
	$(SYSTEM_POCL) $(BIN)/python -c "import ckw; assert ckw.context().device.driver_version != '3.0-rc2', 'no system PoCL'"
	$(SYSTEM_POCL) $(PYTEST) -m "not slow and not thorough"

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(VENV)/no-drivers:
	mkdir -p $@
