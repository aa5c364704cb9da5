PYTHON ?= python3
BIN := .venv/bin
DEMO_DIR ?= runs/demo

# Compiling every installed module takes minutes, so Python caches those that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench lint format

demo: .venv/with-demo
	$(BIN)/t5x-metrics train --gin_file=demo.gin --gin.MODEL_DIR=$(DEMO_DIR)

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(BENCH)

lint: .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/with-test
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"This needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
