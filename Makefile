PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

PIP := $(BIN)/pip install -q --no-compile -c constraints.txt

# TORCH chooses the wheel of torch for a new .venv: `pypi`, which on Linux brings 3 GB of CUDA, or `cpu`.
NVIDIA_DRIVER = nvidia-smi -L >/dev/null 2>&1 || test -e /proc/driver/nvidia/version
TORCH ?= $(shell if [ "$$(uname -s)" != Linux ] || $(NVIDIA_DRIVER); then echo pypi; else echo cpu; fi)
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
# Unlike `==`, `===` does not match a build such as +cpu.
PYPI_TORCH := torch===$(shell sed -n 's/^torch==//p' constraints.txt)

install-torch-pypi = $(PIP) '$(PYPI_TORCH)'
# A torch that pip already has comes first. Its dependencies come later, from the usual index.
install-torch-cpu = $(PIP) --no-deps --no-index torch 2>/dev/null \
	|| $(PIP) --no-deps --index-url $(TORCH_CPU_INDEX) --retries 1 --timeout 10 torch 2>/dev/null \
	|| echo "No CPU wheel of torch came from $(TORCH_CPU_INDEX). Installing PyPI's larger one, which also runs on a CPU."

.PHONY: setup demo test test-all lint check-pins

setup: .venv/installed

# Modules are compiled on first use. Where Python may not keep the result, they are all compiled here, or each start would.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(or $(install-torch-$(TORCH)),$(error TORCH is '$(TORCH)'. Use cpu or pypi))
	$(PIP) -e '.[dev]'
	test -z "$$PYTHONDONTWRITEBYTECODE" || $(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

demo: setup
	$(BIN)/rayspec generate "Explain how a hash table works, with a short example in Python." --max-tokens 200

test: setup
	$(PYTEST) -m 'not slow'

test-all: setup check-pins
	$(PYTEST)

# Resolves the pins against PyPI's wheel of torch. It installs nothing, but pip may download 3 GB to read the metadata.
check-pins: setup
	$(PIP) --dry-run --ignore-installed '$(PYPI_TORCH)' '.[dev]'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
