PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COVERAGE := COVERAGE_RCFILE=$(CURDIR)/coverage.ini COVERAGE_FILE=$(CURDIR)/.coverage $(BIN)/coverage
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Where system tests run, and which device the gate asks for.
DEVICE ?= cpu
# On an NPU, the torch and torch_npu of $(PYTHON) are used as they are: only they are known to fit its CANN.
NPU_VENV ?= .venv-npu
OLDEST_VENV ?= .venv-oldest
SYSTEM_BIN := $(if $(filter npu,$(DEVICE)),$(NPU_VENV)/bin,$(BIN))
SYSTEM_REPORTS ?= reports
# On cards, every kernel. A CPU has had them all from `make verify`.
SYSTEM_TARGETS ?= $(if $(filter cpu,$(DEVICE)),examples/ring_kernel.py --num-cards 2 --dtype bf16)
# Set it to have the gate ask for coverage of the lines that differ from that branch.
COMPARE_BRANCH ?=

.PHONY: verify mutants test oldest system gate lint docs install-check clean-reports clean

verify: $(VENV)/.installed
	$(BIN)/hp-verify run --json reports/verify.json

# Two small meshes and a small effort: each of some 500 mutants is a replay.
mutants: $(VENV)/.installed
	$(BIN)/hp-verify layouts mc2 --mutants --mesh 2 --mesh 2x2 --effort 0.03 --json reports/mutants.json

test: $(VENV)/.installed-test $(VENV)/.wheel-torch_npu
	$(BIN)/python -m compileall -q hyper_parallel  # or each of the tests' many processes may compile it again
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest -n 2 --junitxml reports/tests.junit.xml
	$(COVERAGE) combine --quiet
	$(BIN)/hp-verify stamp .coverage
	$(COVERAGE) report

# The quick tests, on the oldest torch and Python.
oldest: $(OLDEST_VENV)/.oldest
	$(OLDEST_VENV)/bin/python -m pytest -q -n 2 tests/st/test_versions.py tests/st/test_devices.py tests/ut/layer/test_dtensor.py tests/ut/layer/test_mesh.py \
		--junitxml reports/oldest.junit.xml

# On an NPU the vendor's kernels come first, and then the portable ones, which run whatever is outside the chip's limits.
system: $(if $(filter npu,$(DEVICE)),$(NPU_VENV)/.beside-npu,$(VENV)/.installed-test)
	$(SYSTEM_BIN)/python -m pytest tests/st/test_devices.py --hp-device $(DEVICE) --junitxml $(SYSTEM_REPORTS)/system-$(DEVICE).junit.xml
	$(SYSTEM_BIN)/hp-verify precision $(SYSTEM_TARGETS) --device $(DEVICE) --json $(SYSTEM_REPORTS)/system-$(DEVICE).json
ifeq ($(DEVICE),npu)
	$(SYSTEM_BIN)/hp-verify precision $(SYSTEM_TARGETS) --device npu --backend portable --json $(SYSTEM_REPORTS)/system-npu-portable.json
endif

gate: $(VENV)/.installed
	$(BIN)/hp-verify gate --require-device $(DEVICE) $(if $(COMPARE_BRANCH),--compare-branch $(COMPARE_BRANCH)) \
		--html reports/index.html --junit reports/gate.junit.xml --markdown reports/summary.md \
		--cobertura reports/cobertura.xml --coverage-html reports/coverage

# With the test extras, since they decide which numpy mypy sees.
lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-test
	$(BIN)/python -m docs.generate

# A wheel and a git+file install, each with its dependencies in a new environment: `make install-check PYTHON=python3.10`.
install-check:
	$(PYTHON) -m tests.installing

clean-reports:
	rm -rf reports

clean: clean-reports
	rm -rf $(VENV) $(NPU_VENV) $(OLDEST_VENV) .coverage .coverage.* build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

# Triton comes last and unresolved, since PyPI's Linux build of torch 2.13 pins an older one.
$(VENV)/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test-tools,lint]'
	$(BIN)/python -m pip install --quiet --no-deps "triton>=3.9,<3.10; python_version >= '3.11'"
	touch $@ $(VENV)/.installed

$(NPU_VENV)/.beside-npu: pyproject.toml
	$(PYTHON) -c 'import torch_npu' || (echo "set PYTHON to the Python of this machine's Ascend stack" >&2; exit 2)
	$(PYTHON) -m venv $(NPU_VENV)
	$(PYTHON) -c 'import site; print(f"import site; list(map(site.addsitedir, {site.getsitepackages()}))")' \
		> "$$($(NPU_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/stack.pth"
	$(NPU_VENV)/bin/python -m pip install --quiet --editable '.[test-core]'
	touch $@

$(OLDEST_VENV)/.oldest: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST_VENV)) --channel conda-forge python=3.10 pip 'pytorch=2.7.1=cpu*'
	$(OLDEST_VENV)/bin/python -m pip install --quiet --editable '.[test-core]'
	$(OLDEST_VENV)/bin/hp-verify doctor --install-triton
	touch $@

# For its schemas and shape functions. Off sys.path: without CANN, it would stop torch from importing.
$(VENV)/.wheel-torch_npu: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --no-compile --upgrade --target $(VENV)/vendor torch_npu
	touch $@
