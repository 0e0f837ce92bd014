PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NB ?= $(wildcard nbs/*/*.ipynb nbs/api/*/*.ipynb)
MARK ?= pretrained or not pretrained
PYTEST = $(BIN)/python -m pytest -n 2 --dist worksteal -q
QUICK = check faults fidelity fused gradients layout neighbours numbers manual outcomes repair replay report saving scale shape surface training verdicts

.PHONY: demo test quick lint bench bench-lean bench-budget bench-checks sweep gpu wheels export outputs docs

demo: $(VENV)/.base
	$(BIN)/python -m fastamp.demo

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m 'not cuda and ($(MARK))'
	@if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; then $(PYTEST) -m 'cuda and ($(MARK))'; \
	elif PYTHONPATH=tests $(BIN)/python -c 'import fakecuda'; then PYTHONPATH=tests $(PYTEST) -p fakecuda -m 'cuda and ($(MARK))'; \
	else echo "The CUDA tests did not run: there is no GPU, and the stand-in needs g++ and PyPI's Linux build of torch."; test -z "$(REQUIRE_CUDA)"; fi

quick: lint
	$(PYTEST) -m 'not cuda' -k 'not widened' $(QUICK:%=tests/test_%.py)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-lean: $(VENV)/.bench
	CUDA_VISIBLE_DEVICES= PYTHONPATH=tests:benchmarks $(BIN)/python -c "import fakecuda, lean; lean.main()" memory counts --out nbs/guide/results/lean-memory.md
	for part in speed learning; do $(BIN)/python benchmarks/lean.py $$part --out nbs/guide/results/lean-$$part.md || exit; done

bench-budget: $(VENV)/.bench
	CUDA_VISIBLE_DEVICES= PYTHONPATH=tests:benchmarks $(BIN)/python -c "import fakecuda, budget; budget.main()" --out nbs/guide/results/budget.md

bench-checks: $(VENV)/.bench
	PYTHONPATH=tests:benchmarks $(BIN)/python -c "import torch; torch.cuda.is_available() or __import__('fakecuda'); import checks; checks.main()" \
		memory --out nbs/guide/results/checks-memory.md
	$(BIN)/python benchmarks/checks.py time --out nbs/guide/results/checks-time.md

sweep: $(VENV)/.dev
	$(BIN)/python benchmarks/sweep.py $(ARGS)

gpu: $(VENV)/.dev $(VENV)/.bench
	PYTHON=$(BIN)/python bash benchmarks/gpu.sh

# What fastai needs beyond torch, torchvision and the usual scientific packages, and `lean`'s peers, for a machine with no network
wheels: | $(BIN)/python
	$(BIN)/python -m pip download --no-deps --only-binary=:all: --python-version $(or $(FOR_PYTHON),3.12) -d .whl 'fastai>=2.8.12,<2.9' fastcore \
		fastdownload fastprogress fasttransform plum-dispatch beartype python-fasthtml starlette itsdangerous python-multipart \
		requests urllib3 idna certifi charset-normalizer psutil torch-optimi torchao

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
