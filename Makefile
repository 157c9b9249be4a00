PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test lint bench bench-error limits chaos soak overload redis example-tools

serve: .venv/.server
	$(BIN)/gradmill serve $(ARGS)

test: lint redis example-tools
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench redis
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.estimators

bench-error: .venv/.bench
	$(BIN)/python -m benchmarks.error $(ARGS)

limits: .venv/.dev redis
	$(BIN)/python -m benchmarks.limits $(ARGS)

chaos soak overload: .venv/.dev redis
	$(BIN)/python -m benchmarks.endurance $@ $(ARGS)

# The tests and benchmarks start their own servers, on free loopback ports.
redis:
	@scripts/install-programs redis-server:redis-server

# What the examples in other languages need, since the tests run them.
example-tools:
	@scripts/install-programs node:nodejs npm:npm curl:curl jq:jq openssl:openssl g++:g++ \
		curl-config:libcurl4-openssl-dev libmsgpack-cxx-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable ".[$*]"
	@touch $@
