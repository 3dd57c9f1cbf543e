PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: schemas demo demo-kafka test lint bench results constraints

demo: $(READY)
	$(BIN)/armstream demo

demo-kafka: $(READY)
	$(BIN)/python -m tests.support.local_kafka -- $(BIN)/armstream demo --broker {broker}

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m tests.benchmarks.throughput

results: $(READY)
	$(BIN)/python -m tests.studies

schemas: $(READY)
	$(BIN)/python -m stream_app.service.openapi schemas

constraints: $(READY)
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
