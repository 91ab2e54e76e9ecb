PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

# The major.minor version of an interpreter. Empty if it does not run, like the pyenv shim of an inactive version.
get_version = $(shell "$(1)" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
INTERPRETER_VERSION := $(call get_version,$(PYTHON))
HAS_UV := $(shell uv --version 2>/dev/null)

ifneq ($(INTERPRETER_VERSION),)
CREATE_VENV = $(if $(HAS_UV),uv venv --quiet --seed --python "$(PYTHON)","$(PYTHON)" -m venv) .venv
else ifneq ($(origin PYTHON),file)
CREATE_VENV = $(error PYTHON=$(PYTHON) does not run. Set PYTHON to an interpreter, or unset it)
else ifneq ($(HAS_UV),)
CREATE_VENV = uv venv --quiet --seed --python $(PYTHON_VERSION) .venv
else
CREATE_VENV = $(error Python $(PYTHON_VERSION) not found. Install uv, which downloads it (`pipx install uv`, or see \
https://docs.astral.sh/uv), or run `make PYTHON=/path/to/$(PYTHON)`)
endif

INSTALL = $(if $(HAS_UV),uv pip install --python $(BIN)/python,$(BIN)/python -m pip install) --quiet

# Recreate .venv unless it has pip and a working interpreter of the requested version.
REQUESTED_VERSION := $(if $(filter file,$(origin PYTHON)),$(PYTHON_VERSION),$(or $(INTERPRETER_VERSION),unavailable))
ifneq ($(if $(wildcard $(BIN)/pip),$(call get_version,$(BIN)/python)),$(REQUESTED_VERSION))
VENV_PREREQUISITE := create-venv
endif

.PHONY: demo test lint create-venv

demo: .venv/product
	$(BIN)/dmgbench run quick -o demo --overwrite
	$(BIN)/dmgbench infer demo/data/6x512-seed0/images/joplin-tornado_90000000_pre_disaster.png \
		demo/data/6x512-seed0/images/joplin-tornado_90000000_post_disaster.png -o demo/pair --overwrite

test: .venv/tools
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

create-venv:
	@if [ -e .venv ]; then rm -rf .venv-previous && mv .venv .venv-previous && echo "Moved .venv to .venv-previous"; fi
	$(CREATE_VENV)

.venv/product: pyproject.toml $(VENV_PREREQUISITE)
	$(INSTALL) -e .
	touch $@

.venv/tools: pyproject.toml $(VENV_PREREQUISITE)
	$(INSTALL) -e ".[test,lint]"
	touch $@ .venv/product
