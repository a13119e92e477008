PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

demo: $(VENV)/installed
	$(BIN)/zoo train gpt-nano --preset fsdp --simulate 4 --steps 500 --out runs/demo
	$(BIN)/zoo generate runs/demo --prompt "The " --temperature 0.7 --max-new-tokens 300

test: $(VENV)/installed
	$(BIN)/pytest -n 2

test-slow: $(VENV)/installed
	$(BIN)/pip install --quiet torch==2.13.0 transformers wandb
	$(BIN)/pip install --quiet --no-deps timm
	$(BIN)/pytest -n 2 -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
