PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test test-all lint

setup: .venv/installed

# torch goes first and alone, so that a wheel that pip can find locally wins over a download.
# Modules are compiled on first use. Where Python may not keep the result, they are all compiled here, or each start would.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	test -z "$$PYTHONDONTWRITEBYTECODE" || $(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

demo: setup
	$(BIN)/rayspec generate "Explain how a hash table works, with a short example in Python." --max-tokens 200

test: setup
	$(PYTEST) -m 'not slow'

test-all: setup
	$(PYTEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
