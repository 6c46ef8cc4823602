PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA ?= micromamba
SPEC := pyproject.toml settings.ini setup.py
OLDEST ?= .venv-oldest
JOBS ?= 2

ifdef WHEELS  # With no network: $(PYTHON) as it is, and beside it the wheels that `make wheels` gathered
GPU_ENV := $(VENV)/wheels
GPU_PYTHON := PYTHONPATH="$(CURDIR):$(abspath $(VENV))/wheels$(if $(PYTHONPATH),:$(PYTHONPATH))" $(PYTHON)
else
GPU_ENV := $(VENV)/.dev
GPU_PYTHON := $(BIN)/python
export PATH := $(abspath $(BIN)):$(PATH)
endif

.PHONY: demo test test-oldest test-gpu test-cluster wheels test-install test-docs lab export outputs check workflows docs check-site bench

demo: $(VENV)/.base  ## FOLDER=path loads your own files
	$(BIN)/mediakit demo $(if $(FOLDER),"$(FOLDER)")

test: $(VENV)/.dev  ## TESTS="tests/test_loader.py -k resume" chooses
	$(BIN)/pytest -q -n $(JOBS) $(TESTS)

test-oldest: $(OLDEST)/.oldest  ## with every floor of settings.ini
	PATH="$(abspath $(OLDEST))/bin:$$PATH" $(OLDEST)/bin/pytest -q -n $(JOBS) $(TESTS)

test-gpu: $(GPU_ENV)
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA device")'
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -q -m gpu $(TESTS)

wheels: $(VENV)/.base  ## HAVE=packages.txt FOR=3.12 describe the machine with no network
	$(BIN)/python .ci/wheels.py "$(HAVE)" .wheels --python "$(FOR)" $(if $(MACHINE),--machine $(MACHINE))

test-cluster: $(VENV)/.dev  ## Ray on two nodes, of which one is killed; needs root and iproute2
	unshare -n env RAY_USAGE_STATS_ENABLED=0 $(BIN)/python tests/programs/two_nodes.py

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
	$(BIN)/python .ci/site_search.py
	$(BIN)/python .ci/site_links.py

check-site: docs  ## the layout and the search, in Chromium
	$(BIN)/python .ci/site_browser.py

test-docs: $(VENV)/.dev  ## prepare every page, and render the tutorials
	$(call tool,quarto) $(BIN)/nbdev-proc-nbs
	$(call tool,quarto) quarto render _proc/recipes --quiet
	test -s _proc/_docs/recipes/curation.html

workflows: $(VENV)/.dev
	$(call tool,actionlint) actionlint

ifeq ($(firstword $(PARTS)),gpu)
bench: $(GPU_ENV)  ## PARTS="gpu --tiny" tries it on the CPU
	$(GPU_PYTHON) benchmarks/gpu.py $(filter-out gpu,$(PARTS))
else
bench: $(VENV)/.bench  ## PARTS="video loader" chooses; benchmarks/run.py lists them
	@command -v ffmpeg >/dev/null || { echo "The benchmarks need FFmpeg: it makes the footage, and torchcodec loads its libraries."; exit 1; }
	$(BIN)/python benchmarks/run.py $(PARTS)
endif

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mediakit needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(SPEC) | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(SPEC) | $(BIN)/pip
	$(BIN)/pip install -e ".[$*,decord]"
	@touch $@ $(VENV)/.base

$(VENV)/wheels: $(wildcard $(WHEELS)/*.whl)
	rm -rf $@
	$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --target $@ $(WHEELS)/*.whl

# With uv, since pip searches for very long among the tools' versions. trl asks for a newer torch, so here
# the tests only read its chat templates, and skip its trainers.
$(OLDEST)/.oldest: $(SPEC) .ci/oldest.py
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q uv
	$(OLDEST)/bin/python .ci/oldest.py > $(OLDEST)/oldest.txt
	grep -v '^trl=' $(OLDEST)/oldest.txt | $(OLDEST)/bin/uv pip install -q -p $(OLDEST) -r - -e .
	grep '^trl=' $(OLDEST)/oldest.txt | $(OLDEST)/bin/uv pip install -q -p $(OLDEST) --no-deps -r -
	@touch $@
