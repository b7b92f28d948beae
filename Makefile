PYTHON ?= python3
VENV ?= .venv
# Extras to install as well, such as EXTRAS=cuda or EXTRAS=tpu,tensorflow.
EXTRAS ?=
ARGS ?=

BIN := $(VENV)/bin
comma := ,
# One stamp file per installed extra, so that each target installs only what it needs, once.
installed = $(foreach extra,base $(subst $(comma), ,$(EXTRAS)) $(1),$(VENV)/.installed-$(extra))

.PHONY: install demo test lint docs bench
.NOTPARALLEL:

install: $(call installed)

demo: $(call installed)
	$(BIN)/capsjax train $(ARGS)

test: $(call installed,test)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(call installed,dev)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(call installed,dev)
	$(BIN)/mkdocs build --strict

bench: $(call installed,bench)
	$(BIN)/python -m experiments.bench $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("capsjax needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.$(if $(filter base,$*),,[$*])'
	@touch $@
