PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# This works with scikit-learn 1.10, but sklearn-compat declares an older limit, so pip's resolver
# would select a release that fails to import.
IMBLEARN := 'imbalanced-learn>=0.14.2' sklearn-compat

.PHONY: demo test bench wheel

demo: $(VENV)/.installed-core
	@mkdir -p build
	@$(BIN)/python examples/demo.py
	@echo "Palmer penguins: data by Kristen Gorman and Palmer Station LTER, CC0 (examples/data/README.md)"
	$(BIN)/nearkin fit examples/data/penguins.csv --target species -o build/penguins.nearkin --report build/penguins.html
	$(BIN)/nearkin predict build/penguins.nearkin examples/data/new_penguins.csv
	$(BIN)/nearkin explain build/penguins.nearkin examples/data/new_penguins.csv --row P107 --top 4

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

# Name tables to run only those: make bench TABLES="few-features one-row"
bench: $(VENV)/.installed-bench
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(TABLES)

# A wheel with precompiled kernels, in dist/. See docs/installation.md.
wheel: $(VENV)/.installed-core
	rm -rf build/precompiled
	$(BIN)/python -m nearkin.precompilation.wheel build/precompiled
	NEARKIN_PRECOMPILED_DIRECTORY=build/precompiled $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	$(if $(filter dev bench,$*),$(BIN)/python -m pip install --quiet --no-deps $(IMBLEARN))
	@touch $@
