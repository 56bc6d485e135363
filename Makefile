# Each target sets up .venv first. To use an environment that has the dependencies already:
#     make test-gpu BIN=/path/to/its/bin
PYTHON ?= python3
BIN ?= .venv/bin
OWN := $(filter .venv/bin,$(BIN))
READY := $(if $(OWN),.venv/ready)
INSTALL := .venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# Makes bytecode on all cores, where pip uses one. Some packages have files that don't compile.
COMPILE := .venv/bin/python -m compileall -qq -j 0 .venv/lib || true
RUN := PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(BIN)/python

.PHONY: demo test test-gpu lint format

demo: $(if $(OWN),.venv/installed)
	$(RUN) -m kernelgauge demo

test: $(READY)
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-gpu: $(READY)
	$(RUN) -m pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/ready: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) '.[dev]'
	$(COMPILE)
	touch $@ .venv/installed
