PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COVERAGE := COVERAGE_RCFILE=$(CURDIR)/coverage.ini COVERAGE_FILE=$(CURDIR)/.coverage $(BIN)/coverage
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
MC2_RULES := */parallel_all_gather_matmul.py,*/parallel_matmul_reduce_scatter.py,*/parallel_fused_linear.py,*/parallel_experts.py,*/fused_rule.py

.PHONY: verify test lint docs clean

verify: $(VENV)/.installed
	$(BIN)/hp-verify run

test: $(VENV)/.installed-test $(VENV)/.wheel-torch_npu
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest -n 2
	$(COVERAGE) combine --quiet
	$(COVERAGE) report
	$(COVERAGE) report --include='$(MC2_RULES)' --no-skip-covered --fail-under=100

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m tests.backend_table

clean:
	rm -rf $(VENV) .coverage .coverage.* build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@ $(VENV)/.installed

# For its schemas and shape functions. Off sys.path: without CANN, it would stop torch from importing.
$(VENV)/.wheel-torch_npu: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --no-compile --upgrade --target $(VENV)/vendor torch_npu
	touch $@
