PYTHON ?= python3
BIN := .venv/bin
STUBS ?= driver
# The folder that holds conformance/, failing/ and models/.
export NNDRIVER_TEST_DATA ?= ../shared
CONFORMANCE = $(BIN)/nndriver conformance "$(NNDRIVER_TEST_DATA)/conformance"

.PHONY: demo test test-shared conformance test-all soak fuzz lint protos check-protos support-table opencl
.PHONY: native lint-native test-sanitized

demo: .venv/.run opencl
	$(BIN)/nndriver demo

test: .venv/.test opencl
	$(BIN)/pytest -n auto --dist worksteal

test-shared: .venv/.test opencl
	$(BIN)/pytest -n auto --dist worksteal tests/shared

conformance: .venv/.run opencl
	mkdir -p build
	$(CONFORMANCE) --junit build/reference.xml --strict --compute reference
	$(CONFORMANCE) --junit build/litert.xml --compute litert
	$(CONFORMANCE) --junit build/default.xml --strict
	$(CONFORMANCE) --junit build/opencl.xml --strict --compute opencl

test-all: test test-shared conformance

native:
	$(PYTHON) native/build.py

lint-native:
	cppcheck --quiet --error-exitcode=1 --std=c11 --enable=warning,performance,portability -Inative native

# Python never frees all that it has, so only the C programs are checked for leaks.
# libstdc++ must be there from the start, for AddressSanitizer to wrap its exceptions.
test-sanitized: .venv/.test .venv/tflite-runtime
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 \
		NNDRIVER_TFLITE_RUNTIME=.venv/tflite-runtime/bin/python $(BIN)/pytest tests/native

soak: .venv/.test opencl
	$(BIN)/python -m tests.soak $(SOAK)

fuzz: .venv/.test opencl
	$(BIN)/python -m tests.fuzz $(FUZZ)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

protos: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iprotos protos/nndriver/v1/*.proto \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(STUBS))

check-protos: .venv/.dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) protos STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/nndriver/v1 driver/nndriver/v1

support-table: .venv/.run
	$(BIN)/python scripts/support_table.py

opencl:
	@sh scripts/ensure_opencl.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# It needs NumPy 1, and has wheels up to Python 3.11.
.venv/tflite-runtime: | $(BIN)/pip
	$(PYTHON) -m venv --without-pip $@
	$(BIN)/pip --python $@/bin/python install --quiet --disable-pip-version-check --no-compile \
		tflite-runtime==2.14.0 'numpy<2' || { rm -r $@; exit 1; }

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.test .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
