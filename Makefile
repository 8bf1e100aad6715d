PYTHON ?= python3
BIN := .venv/bin

# Otherwise each process that a test starts compiles distgan anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo quick test lint docs gpu-kit gpu-check

install: .venv/installed

demo: .venv/installed
	$(BIN)/distgan demo

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal @tests/quick.txt

# A worker more than CI has cores, since the tests of SLURM and of hangs mostly wait.
test: .venv/installed-dev
	$(BIN)/pytest -n 3 --dist loadgroup --ignore tests/mock_gpu
	tests/mock_gpu/run $(BIN)/python -m pytest -n 2 --dist worksteal tests/mock_gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/settings_page.py
	$(BIN)/mkdocs build --strict

gpu-kit: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu.kit $(ARGS)

gpu-check:
	$(PYTHON) -m benchmarks.gpu.start $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch .venv/installed $@
