VENV ?= .venv
PYTHON = $(VENV)/bin/python
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# A file stays with one worker, since its tests share slow fixtures.
TWO_WORKERS = --numprocesses=2 --dist=loadfile

.PHONY: demo setup test lint

demo: $(VENV)/.product
	$(VENV)/bin/ppl score distilbert/distilgpt2 examples/sample.txt

setup: $(VENV)/.development

test: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(TWO_WORKERS)

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports --no-cache

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(PYTHON)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(PYTHON)
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.product

-include benchmarks/targets.mk tests/model/targets.mk
