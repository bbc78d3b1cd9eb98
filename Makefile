PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Stages and options of benchmarks/gpu_check.py. By default it runs all stages.
GPU_CHECK ?=

.PHONY: demo test lint test-slow test-browser test-slurm test-wheel test-gpu

demo: .venv/.runtime
	$(BIN)/factual-dpo demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow

test-browser: .venv/.dev
	$(BIN)/pytest -m browser

test-slurm: .venv/.dev
	$(BIN)/pytest -m slurm

test-wheel: .venv/.dev
	$(BIN)/pytest -m wheel

# It installs and downloads nothing, since a GPU node may have no network.
test-gpu:
	PYTHONPATH="src:$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(GPU_CHECK)

# torch goes in first, so that the tested release is the one that the other packages find.
.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[label]'
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
