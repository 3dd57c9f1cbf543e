PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.installed-dev

.PHONY: demo demo-kafka compiled test test-long lint bench chaos results schemas constraints

demo: $(INSTALLED)
	$(BIN)/armstream demo

demo-kafka: $(READY)
	$(BIN)/python -m tools.kafka.local -- $(BIN)/armstream demo --broker {broker}

# Once, or else each of the tests' first workers would compile for itself.
compiled: $(READY)
	$(BIN)/python -c 'from stream_app.runtime.warm_up import warm_up; warm_up()'

# Many tests wait for real programs, so two cores take three at a time.
test: compiled
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not long"

test-long: compiled
	$(BIN)/pytest -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m tools.benchmarks.throughput $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tools.kafka.chaos $(ARGS)

results: $(READY)
	$(BIN)/python -m tools.studies

schemas: $(READY)
	$(BIN)/python -m stream_app.service.openapi schemas

constraints: $(READY)
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
