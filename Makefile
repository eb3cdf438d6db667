PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

# torch goes first and alone, so that a wheel that pip can find locally wins over a download.
# Bytecode is compiled here, on every core: pip would use one, and PYTHONDONTWRITEBYTECODE would leave it to each start.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

demo: setup
	$(BIN)/rayspec generate "Explain how a hash table works, with a short example in Python." --max-tokens 200

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
