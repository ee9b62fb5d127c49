VENV ?= .venv
PYTHON = $(VENV)/bin/python
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo setup test lint

demo: $(VENV)/.product
	$(VENV)/bin/ppl score distilbert/distilgpt2 examples/sample.txt

setup: $(VENV)/.development

test: setup
	$(PYTHON) -m pytest

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(PYTHON)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(PYTHON)
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.product

-include benchmarks/targets.mk tests/model/targets.mk
