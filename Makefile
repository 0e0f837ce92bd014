PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NB ?= $(wildcard nbs/*/*.ipynb)

.PHONY: demo test bench gpu export outputs docs

demo: $(VENV)/.base
	$(BIN)/python -m fastamp.demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -n 2 --dist worksteal -q

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu: $(VENV)/.dev $(VENV)/.bench
	PYTHON=$(BIN)/python bash benchmarks/gpu.sh

export: $(VENV)/.dev
	$(BIN)/nbdev-export
	$(BIN)/python tools/notebooks.py readme

outputs: export
	$(BIN)/python tools/notebooks.py save $(NB)

docs: $(VENV)/.dev
	@command -v quarto >/dev/null || { echo 'make docs needs quarto on the PATH: see https://quarto.org, or `conda install -c conda-forge quarto`.'; exit 1; }
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/nbdev-docs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: settings.ini | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: settings.ini | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@
