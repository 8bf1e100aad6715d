PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs gpu-check

install: .venv/installed

demo: .venv/installed
	$(BIN)/distgan demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/settings_page.py
	$(BIN)/mkdocs build --strict

gpu-check: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch .venv/installed $@
