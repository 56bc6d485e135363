# Each target sets up .venv first. To use an environment that has the dependencies already:
#     make test-gpu BIN=/path/to/its/bin
PYTHON ?= python3
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/ready)
RUN := PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(BIN)/python

.PHONY: demo test test-gpu lint format

demo: $(READY)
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

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
