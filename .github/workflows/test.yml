name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: make ${{ matrix.target }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test]
        python: ["3.11", "3.12", "3.13"]
        include:
          - target: demo
            python: "3.11"
          - target: test-plain
            python: "3.x" # The newest.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          # The others install less, and must not save their cache under the tests' key.
          cache: ${{ matrix.target == 'test' && 'pip' || '' }}
          cache-dependency-path: pyproject.toml
      - name: Cache the Hugging Face models
        if: matrix.target == 'test'
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: huggingface-${{ hashFiles('tests/models/*.py') }}
          restore-keys: huggingface-
      - run: make ${{ matrix.target }}
