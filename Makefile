PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-fast lint reference

demo: $(VENV)/product
	$(BIN)/des run scenarios/quickstart.yaml --out "$$(mkdir -p results && mktemp -d results/demo-XXXX)"

test: $(VENV)/test
	$(PYTEST)

test-fast: $(VENV)/test
	$(PYTEST) -m 'not slow'

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/product
	$(BIN)/python docs/make_reference.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Each of these files records that an install is up to date.
$(VENV)/product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/test $(VENV)/lint: $(VENV)/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
