PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SPEC := pyproject.toml settings.ini setup.py
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lab export outputs check bench

demo: $(VENV)/.base  ## FOLDER=path loads your own files
	$(BIN)/mediakit demo $(if $(FOLDER),"$(FOLDER)")

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

lab: $(VENV)/.dev
	$(BIN)/jupyter lab nbs

export: $(VENV)/.dev  ## notebooks to package and README
	$(BIN)/python .ci/sync.py --write

outputs: export  ## run the notebooks and store their pictures
	$(BIN)/nbdev-test --save
	$(BIN)/nbdev-clean
	$(BIN)/python .ci/sync.py --write

check: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/sync.py

bench: $(VENV)/.bench  ## PARTS="loader shards web video image chat cache table" chooses
	@command -v ffmpeg >/dev/null || { echo "The benchmarks need FFmpeg: it makes the footage, and torchcodec loads its libraries."; exit 1; }
	$(BIN)/python benchmarks/run.py $(PARTS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mediakit needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(SPEC) | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(SPEC) | $(BIN)/pip
	$(BIN)/pip install -e ".[$*,decord]"
	@touch $@ $(VENV)/.base
