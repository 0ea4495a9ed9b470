PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find native -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test lint docs test-apple test-arm test-cuda test-peers test-packaging sanitize benchmark clean

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The stamp .venv/with-NAME stands for the package's dependencies and those of its extra NAME.
.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python tools/requirements.py $* > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

.venv/built: setup.py $(NATIVE) .venv/with-build
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

build: .venv/built

demo: build .venv/with-demo
	$(BIN)/python -m models.digits

test: build .venv/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2

benchmark: build .venv/with-benchmark
	$(BIN)/python -m benchmarks.inference

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python -m tools.native tidy

docs: build .venv/with-docs
	$(BIN)/python -m mkdocs build --strict

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/with-build
	$(BIN)/python -m tools.native arm

test-apple: .venv/with-build .venv/with-test-apple
	$(BIN)/python -m tools.native apple

# Beside PyTorch, and under packages that call ONNX Runtime. OpenCV needs Debian's libgl1 and libglib2.0-0.
test-peers: build .venv/with-test .venv/with-test-peers
	$(BIN)/pytest --quiet tests/peers

# Needs nvcc and a GPU. With SONNX_Q_CUDA=1, a test that lacks one of them fails and does not skip.
test-cuda: build .venv/with-test .venv/with-test-cuda
	SONNX_Q_CUDA=1 $(BIN)/python setup.py --quiet build_ext --inplace
	SONNX_Q_CUDA=1 $(BIN)/pytest --quiet tests/cuda

test-packaging: | $(BIN)/python
	$(BIN)/python -m tools.check_packaging

sanitize: build .venv/with-test
	$(BIN)/python -m tools.native memory
	$(BIN)/python -m tools.native threads

clean:
	rm -rf build sonnx_q/*.so .venv/built
