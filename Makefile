# Each target sets up what it needs. To use another torch: make test TORCH_VERSION=2.9.0
PYTHON ?= python3
TORCH_VERSION ?= 2.13.0
VENV ?= .venv
PYTEST_ARGS ?=

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard npu_probe/*/csrc/*)
# The first stamp holds the version of torch, so that asking for another one installs it.
INSTALLED := $(VENV)/.installed
TEST_TOOLS := $(VENV)/.test-tools
ifneq ($(shell cat $(INSTALLED) 2>/dev/null),$(TORCH_VERSION))
.PHONY: $(INSTALLED)
endif

# The tests start hundreds of Pythons, which would each compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-quick lint

demo: $(INSTALLED)
	$(BIN)/npu-probe demo

test: lint
	$(BIN)/pytest -n 2 -m "not exhaustive" $(PYTEST_ARGS)

test-all: lint
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

test-quick: lint
	$(BIN)/pytest -n 2 -m "not slow and not pretrained" $(PYTEST_ARGS)

lint: $(TEST_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch goes first and pinned: the package's own range would take the newest release.
$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet torch==$(TORCH_VERSION)
	$(BIN)/pip install --quiet --editable .
	echo $(TORCH_VERSION) > $@

$(TEST_TOOLS): $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
