PYTHON ?= python3
BIN := .venv/bin

# Most installed modules are never imported, so bytecode is written on first import instead of at installation.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --no-compile --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-unit lint precompute

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest

test-unit: .venv/dev
	$(BIN)/pytest tests/unit

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Refits what does not depend on a policy: for the default model in the package, and for the tests' model.
PRECOMPUTED := scopeguard/compiler/precomputed
TEST_CACHE := tests/fixtures/cache
COMPILE := $(BIN)/scopeguard compile policies/banking.yaml --generator none --device cpu --dtype float32

precompute: .venv/dev
	rm -rf $(PRECOMPUTED) $(TEST_CACHE)
	SCOPEGUARD_CACHE=$(PRECOMPUTED) $(COMPILE) --store "$$(mktemp -d)"
	SCOPEGUARD_CACHE=$(TEST_CACHE) $(COMPILE) --store "$$(mktemp -d)" --model HuggingFaceTB/SmolLM2-135M-Instruct
	SCOPEGUARD_CACHE=$(PRECOMPUTED) $(BIN)/python -c "import scopeguard as sg; \
		from scopeguard.compiler.languages.shared import fit_shared_components as fit; \
		config = sg.CompilerConfig(); fit(config.languages.shared, config.kernel_ridge)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) -e ".[dev]"
	touch $@
