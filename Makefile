# The version in .python-version has a wheel for every dependency. Without it, pip compiles clevercsv for python3.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c '' 2>/dev/null && echo $(PINNED_PYTHON) || echo python3)
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test bench

demo: .venv/demo-installed
	$(BIN)/chartcast demo --out demo --force

test: .venv/test-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Benchmarks measure an install without extras. See benchmarks/run.py for ARGS.
bench: .venv/bench-installed .venv/plain/installed
	@$(BIN)/python benchmarks/run.py --python .venv/plain/bin/python $(ARGS)

.venv/plain/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable .
	touch $@

.venv/%-installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@
