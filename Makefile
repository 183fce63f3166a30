PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
# Without bytecode files, each of the tests' many subprocesses would compile the packages again.
PYTEST := PYTHONDONTWRITEBYTECODE= PATH="$$PATH:$(CURDIR)/.tools/bin:$(CURDIR)/.tools/sbin" $(BIN)/pytest
TOOLS := mediamtx mosquitto postgresql docker-compose
# More than the cores of a small machine, since many tests wait for real-time video.
WORKERS ?= 3

.PHONY: demo test test-gpu endurance lint

demo: .venv/demo-installed
	$(BIN)/crosscam demo

# The serial tests mostly wait, so the linters run beside them, at a lower priority.
test: .venv/test-installed .tools
	nice $(MAKE) lint & $(PYTEST) -m serial; status=$$?; wait $$! && exit $$status
	$(PYTEST) -m "not serial" --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# Fails if there is no GPU. The benchmark reads CLIP, or else a generated sample.
test-gpu: .venv/test-installed .tools
	$(PYTEST) --require-gpu -m gpu
	$(BIN)/python -m benchmarks.gpu $(CLIP)

endurance: .venv/test-installed .tools
	$(PYTEST) --long --timeout 0 --capture no tests/e2e/test_endurance.py tests/app/api/test_schema.py

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/%-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	touch $@

# The servers and the Compose validator that the tests run.
.tools:
ifdef CONDA
	$(CONDA) create --yes --prefix $(CURDIR)/.tools --override-channels --channel conda-forge $(TOOLS)
else
	@echo "No micromamba, mamba or conda: tests that need $(TOOLS) skip unless those are on PATH."
endif
