PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready

.PHONY: demo test lint types imports layout smoke

demo: $(READY)
	$(BIN)/crlflow demo

# The tests of servers and clusters mostly wait, so two cores keep three workers busy.
test: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: layout
	cd build/layout && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache

imports: layout
	cd build/layout && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

smoke: $(READY)
	.ci/smoke

# Static tools cannot follow an editable install, so they get the source as it is laid out when installed.
layout: $(READY)
	rm -rf build/layout && mkdir -p build/layout
	cp -Rp crl_core build/layout/ && cp -Rp flows build/layout/crlflow && cp -Rp tasks data build/layout/crlflow/

# Byte-compiling everything would be most of pip's time. Python compiles what is used, and must be let keep it.
unexport PYTHONDONTWRITEBYTECODE
$(READY): deploy/constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint deploy/constraints.txt --editable '.[dev]'
	touch $@
