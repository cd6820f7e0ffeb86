PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.installed
	$(BIN)/jaxntp train fast-tiny

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow"

# These start several processes, or download two small Hugging Face models and compare against PyTorch.
test-slow: $(VENV)/.installed-test $(VENV)/.installed-oracle
	$(PYTEST) -m slow

bench: $(VENV)/.installed-oracle
	$(BIN)/python -m benchmarks.run

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
