PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal
DEMO_DIR ?= runs/demo
GPU_TESTS := tests/test_on_a_gpu.py tests/metrics/test_accumulator.py \
	tests/models/test_long_inputs.py::test_cudnns_attention_equals_xlas

# Compiling every installed module takes minutes, so Python caches those that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-plain test-thorough gpu bench docs lint format

demo: .venv/with-demo
	$(BIN)/t5x-metrics train --gin_file=demo.gin --gin.MODEL_DIR=$(DEMO_DIR)

test: lint
	$(PYTEST)

# With the hub off and its cache empty, a test that downloads fails here until it is marked `online`.
test-fast: .venv/with-test
	HF_HUB_OFFLINE=1 HF_HOME=.venv/no-models HF_HUB_CACHE=.venv/no-models \
		$(PYTEST) -m 'not (slow or online or thorough)'

test-plain:
	.ci/plain

test-thorough: .venv/with-test
	$(PYTEST) -m thorough

# One process, since they share the GPU. It stops at once if JAX finds none.
gpu: export JAX_PLATFORMS = cuda,cpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: .venv/with-test .venv/with-cuda
	$(BIN)/python -c 'import jax; print(jax.devices("gpu")[0].device_kind)'
	JAX_DISABLE_MOST_OPTIMIZATIONS=false JAX_DEFAULT_MATMUL_PRECISION=highest \
		timeout 300 $(BIN)/pytest -m 'not online' $(GPU_TESTS)
	timeout 280 $(BIN)/python -m benchmarks step accumulate

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(BENCH)

docs: .venv/with-docs
	rm -rf site && mkdir -p site/pages
	cp -R README.md CHANGELOG.md LICENSE docs examples site/pages
	$(BIN)/mkdocs build --strict

lint: .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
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
