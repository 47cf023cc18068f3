PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/amends
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test test-full lint stubs check-stubs bench simulate chaos jaeger jaeger-build

demo: $(VENV)/.base
	$(BIN)/amends demo

# Needs no database server, broker or browser.
test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not (postgres or mariadb or nats or jaeger or browser or go or slow)"

# The rest. .ci/run installs the programs that it needs.
test-full: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "postgres or mariadb or nats or jaeger or browser or go or slow"

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

simulate: $(VENV)/.test
	$(BIN)/python -m tests.simulator $(ARGS)

chaos: $(VENV)/.test
	$(BIN)/python -m tests.chaos $(ARGS)

# Built like this, Jaeger has its query API but no web page. For that, see docs/tracing.md.
JAEGER := $(CACHE)/jaeger/jaeger
JAEGER_PACKAGE := github.com/jaegertracing/jaeger/cmd/jaeger

jaeger: $(JAEGER)
	JAEGER_LISTEN_HOST=127.0.0.1 $(JAEGER)

jaeger-build: $(JAEGER)

$(JAEGER):
	mkdir -p $(@D)/module && cd $(@D)/module && rm -f go.mod go.sum && go mod init jaeger-build && \
		go get -tool $(JAEGER_PACKAGE)@v1.75.0 && go build -o $@ $(JAEGER_PACKAGE)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

# An old generator, in an environment of its own: stubs from a newer one would force a newer
# protobuf runtime on every user. It has wheels for Python 3.11 and 3.12.
PROTOC := $(BIN)/uv tool run --quiet --python '>=3.11,<3.13' --from grpcio-tools==1.62.3 \
	--with mypy-protobuf==3.6.0 --with 'setuptools<80' python -W ignore -m grpc_tools.protoc -Iprotos
STUBS_ROOT ?= .

stubs: $(BIN)/uv
	mkdir -p $(STUBS_ROOT)/sdk $(STUBS_ROOT)/coordinator
	$(PROTOC) $(foreach kind,python mypy,--$(kind)_out=$(STUBS_ROOT)/sdk) protos/amends/v1/*.proto
	$(PROTOC) $(foreach kind,grpc_python mypy_grpc,--$(kind)_out=$(STUBS_ROOT)/sdk) \
		protos/amends/v1/coordinator.proto protos/amends/v1/participant.proto
	$(PROTOC) -Icoordinator $(foreach kind,python mypy,--$(kind)_out=$(STUBS_ROOT)/coordinator) \
		coordinator/amends_coordinator/core/record.proto

check-stubs: $(BIN)/uv
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(MAKE) -s stubs STUBS_ROOT=$$fresh && \
		cd $$fresh && find . -type f -print0 | xargs -0 -I{} diff -u $(CURDIR)/{} {}

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.base: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable . --all-extras --requirements pyproject.toml --group test
	touch $@

$(VENV)/.dev: $(VENV)/.test
	$(INSTALL) --group lint --group bench
	touch $@
