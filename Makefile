PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA ?= micromamba
SPEC := pyproject.toml settings.ini setup.py
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-gpu test-install test-docs lab export outputs check workflows docs bench

demo: $(VENV)/.base  ## FOLDER=path loads your own files
	$(BIN)/mediakit demo $(if $(FOLDER),"$(FOLDER)")

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA device")'
	$(BIN)/pytest -q tests/test_notebooks.py -k gpu_cells

test-install:
	PYTHON=$(PYTHON) .ci/install.sh

lab: $(VENV)/.dev
	$(BIN)/jupyter lab nbs

export: $(VENV)/.dev  ## notebooks to package and README
	$(BIN)/python .ci/sync.py --write

outputs: export  ## run the notebooks and store their pictures
	$(BIN)/nbdev-test --save
	$(BIN)/python .ci/outputs.py
	$(BIN)/nbdev-clean
	$(BIN)/python .ci/sync.py --write

check: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/sync.py

# $(call tool,NAME) runs what follows with NAME on the PATH, from conda-forge if it is not there already.
tool = $(if $(shell command -v $(1)),,test -x $(VENV)/$(1)/bin/$(1) || $(CONDA) create -y -q -p $(abspath $(VENV))/$(1) -c conda-forge $(1) >/dev/null \
	|| { echo "This needs $(1) on the PATH, or micromamba to install it."; exit 1; }; $(CONDA) run -p $(abspath $(VENV))/$(1))

docs test-docs: export PYTHONPATH := $(abspath .ci)
docs: $(VENV)/.dev  ## the site, in _docs
	$(call tool,quarto) $(BIN)/nbdev-docs
	$(BIN)/python .ci/site_links.py

test-docs: $(VENV)/.dev  ## prepare every page, and render the tutorials
	$(call tool,quarto) $(BIN)/nbdev-proc-nbs
	$(call tool,quarto) quarto render _proc/recipes --quiet
	test -s _proc/_docs/recipes/curation.html

workflows: $(VENV)/.dev
	$(call tool,actionlint) actionlint

bench: $(VENV)/.bench  ## PARTS="video loader" chooses; benchmarks/run.py lists them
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
