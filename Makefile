PYTHON ?= python3
BIN := .venv/bin
# Most modules are never imported, and compiling them all would take half a minute.
PIP_INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
ENGINE ?= docker
BASE ?= python:3.11-slim
# Container images often set this. Each of the tests' servers would then compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: images kubernetes installs clients grpo prompts bench-studies bench-simulators bench-gradients
.PHONY: _programs bench-terms wind-farm bench-runs browser
.PHONY: serve test lint bench bench-error bench-coverage bench-precision limits chaos soak overload neighbours redis example-tools

serve: .venv/.server .venv/.plot
	$(BIN)/gradmill serve $(ARGS)

# pip and apt install side by side. Two runs of apt cannot, so those targets take turns.
test:
	$(MAKE) --no-print-directory --jobs 2 lint _programs
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

_programs:
	for each in redis example-tools browser; do $(MAKE) --no-print-directory $$each || exit; done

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

bench-gradients: .venv/.bench
	$(BIN)/python -m benchmarks.gradients $(ARGS)

bench-studies: .venv/.bench
	$(BIN)/python -m benchmarks.studies $(ARGS)

bench-simulators: .venv/.simulators
	$(BIN)/python -m benchmarks.simulators $(ARGS)

bench-terms: .venv/.bench
	$(BIN)/python -m benchmarks.terms $(ARGS)

bench-runs: .venv/.dev redis browser
	$(BIN)/python -m benchmarks.runs $(ARGS)

bench-precision: .venv/.bench
	$(BIN)/python -m benchmarks.precision $(ARGS)

bench-coverage: .venv/.bench
	$(BIN)/python -m benchmarks.coverage $(ARGS)

limits: .venv/.dev redis
	$(BIN)/python -m benchmarks.limits $(ARGS)

chaos soak overload neighbours: .venv/.dev redis
	$(BIN)/python -m benchmarks.endurance $@ $(ARGS)

# ENGINE may also be buildah.
images: .venv/.dev redis
	for image in api worker; do \
		BUILDAH_FORMAT=docker $(ENGINE) build --target $$image --tag gradmill-$$image \
			--build-arg BASE=$(BASE) --build-arg TORCH_INDEX=$(TORCH_INDEX) . || exit; \
	done
	ENGINE=$(ENGINE) $(BIN)/pytest tests/deployment/check_images.py

kubernetes: .venv/.dev .venv/kubernetes redis
	@scripts/install-programs promtool:prometheus openssl:openssl
	PATH="$(CURDIR)/.venv/kubernetes/bin:$$PATH" $(BIN)/pytest tests/deployment/check_kubernetes.py

.venv/kubernetes: | $(BIN)/python
	micromamba create --yes --prefix $(CURDIR)/$@ --channel conda-forge \
		kubernetes-server kubernetes-client etcd

# Fresh installs: from a wheel, from a git URL, and with the lowest versions that we accept.
installs: .venv/.dev redis
	$(BIN)/pytest --timeout 1800 tests/deployment/check_installs.py

# Generates the Go, Java and TypeScript clients, builds them, and calls a server through each.
clients: .venv/.dev example-tools
	@scripts/install-programs javac:default-jdk-headless libgeronimo-annotation-1.3-spec-java
	$(BIN)/pytest tests/examples/check_clients.py

grpo: .venv/.dev .venv/.grpo
	$(BIN)/pytest -rP --timeout 1800 tests/examples/check_grpo.py

wind-farm: .venv/.dev .venv/.simulators
	$(BIN)/pytest -rP tests/examples/check_wind_farm.py

prompts: .venv/.dev .venv/.grpo
	$(BIN)/pytest -rP --timeout 1800 tests/examples/check_prompts.py

# The tests and benchmarks start their own servers, on free loopback ports.
redis:
	@scripts/install-programs redis-server:redis-server

# For the tests of the page at /.
browser:
	@scripts/install-programs chromium-headless-shell:chromium-headless-shell

# What the examples in other languages need, since the tests run them.
example-tools:
	@scripts/install-programs node:nodejs npm:npm curl:curl jq:jq openssl:openssl g++:g++ \
		curl-config:libcurl4-openssl-dev libmsgpack-cxx-dev go:golang-go java:default-jre-headless

$(BIN)/python:
	$(PYTHON) -m venv .venv

# On Linux, PyPI's torch brings 3 GB of CUDA libraries, which are of no use without an NVIDIA GPU.
# A mirror that pip already knows may have the CPU build.
.venv/.torch: constraints.txt | $(BIN)/python
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No NVIDIA GPU here, so installing the CPU build of torch."; \
		$(PIP_INSTALL) --no-deps $(CPU_TORCH) 2>/dev/null || \
		$(PIP_INSTALL) --no-deps --index-url $(TORCH_INDEX) $(CPU_TORCH); \
	fi
	@touch $@

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt .venv/.torch
	@echo "Installing Gradmill's $* packages into .venv. The first time takes a few minutes."
	$(PIP_INSTALL) --editable ".[$*]"
	@touch $@
