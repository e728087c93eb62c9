PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080

BIN := .venv/bin
INSTALLED := .venv/installed
OLD := .venv-4.57
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
CSRC := $(wildcard serving/rollserve/kernels/cpu/csrc/*)
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(CSRC)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help install serve test test-4.57 test-neon lint format bench sweep clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Build .venv, with the C++ kernels if there is a compiler

$(INSTALLED): $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@$(BIN)/python -c 'from rollserve.kernels.cpu import instruction_sets as built; \
	  print("CPU kernels:", ", ".join(built()) or "none, for want of a C++ compiler")'
	touch $@

serve: $(INSTALLED) ## Serve MODEL (a Hub id or a folder) on PORT
	$(BIN)/rollserve serve $(MODEL) --port $(PORT)

test: $(INSTALLED) ## Run the tests
	$(BIN)/$(PYTEST)

$(OLD)/installed: $(SOURCES)
	test -x $(OLD)/bin/pip || $(PYTHON) -m venv $(OLD)
	grep -v '^transformers' constraints.txt > $(OLD)/constraints.txt
	$(OLD)/bin/pip install --constraint $(OLD)/constraints.txt --editable . 'transformers==4.57.*' \
	  httpx hypothesis pytest pytest-xdist
	touch $@

test-4.57: $(OLD)/installed ## Run the backends' tests on transformers 4.57, in .venv-4.57
	$(OLD)/bin/$(PYTEST) tests/native tests/scheduler_based tests/proof tests/server/test_real_models.py

test-neon: $(INSTALLED) ## Test the Arm kernels under qemu-user
	$(BIN)/python -m tests.neon

lint: $(INSTALLED) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC) tests/neon/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED) ## Format the Python and the C++
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC) tests/neon/*.cpp

bench: $(INSTALLED) ## Install the peers, measure everything, and update docs/performance.md
	$(BIN)/python -m benchmarks.speed --write
	$(BIN)/python -m benchmarks.speed --write --repeats 1 HuggingFaceTB/SmolLM2-360M-Instruct
	$(BIN)/python -m benchmarks.quality --write
	$(BIN)/python -m benchmarks.scaling --write

sweep: $(INSTALLED) ## Serve a tiny model of every causal architecture in transformers
	$(BIN)/python -m tests.sweep $(ONLY)

clean: ## Remove .venv and the tools' caches
	rm -rf .venv $(OLD) .hypothesis .*_cache
