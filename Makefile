PYTHON ?= python3
BIN := .venv/bin
STUBS ?= driver
# The folder that holds conformance/ and models/.
export NNDRIVER_TEST_DATA ?= ../shared

.PHONY: demo test test-shared lint protos check-protos opencl

demo: .venv/.run opencl
	$(BIN)/nndriver demo

test: .venv/.test opencl
	$(BIN)/pytest -n auto

test-shared: .venv/.test opencl
	$(BIN)/pytest -n auto tests/shared

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

protos: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iprotos protos/nndriver/v1/*.proto \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(STUBS))

check-protos: .venv/.dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) protos STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/nndriver/v1 driver/nndriver/v1

opencl:
	@sh scripts/ensure_opencl.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.test .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
