PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080

BIN := .venv/bin
INSTALLED := .venv/installed
CSRC := $(wildcard serving/rollserve/kernels/cpu/csrc/*)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help install serve test lint format bench sweep clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Build .venv, with the C++ kernels if there is a compiler

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(CSRC)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@$(BIN)/python -c 'from rollserve.kernels.cpu import instruction_sets as built; \
	  print("CPU kernels:", ", ".join(built()) or "none, for want of a C++ compiler")'
	touch $@

serve: $(INSTALLED) ## Serve MODEL (a Hub id or a folder) on PORT
	$(BIN)/rollserve serve $(MODEL) --port $(PORT)

test: $(INSTALLED) ## Run the tests
	$(BIN)/pytest

lint: $(INSTALLED) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED) ## Format the Python and the C++
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

bench: $(INSTALLED) ## Measure rollserve beside transformers' generate
	$(BIN)/python benchmarks/versus_generate.py $(MODEL)

sweep: $(INSTALLED) ## Serve a tiny model of every causal architecture in transformers
	$(BIN)/python -m tests.sweep $(ONLY)

clean: ## Remove .venv and the tools' caches
	rm -rf .venv .hypothesis .*_cache
