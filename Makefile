PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PEERS ?= $(HOME)/.cache/cmfjax/peers
CORTIQ := $(PEERS)/bin/cortiq
QUICK_CORTIQ := $(PEERS)/quick/bin/cortiq
INSTALL_CORTIQ := cargo install cortiq-cli --version 0.8.54 --locked --no-default-features
LLAMA := $(PEERS)/llama
GGML_SOURCE ?= https://github.com/ggml-org/ggml
NEWER_PYTHON := $(PEERS)/python3.12/bin/python
PEER_TESTS := cortiq or transformers or areev or llama
KERNEL_TESTS := kernels or devices
CUDA := $(VENV)/cuda-compiler

# Most of the suite's time is compiling, so by default XLA does not optimise. CI has it optimise.
COMPILE ?= quick
XLA_optimised :=
# An older way to emit code compiles faster, and XLA aborts on its flag once it has dropped it.
OLD_EMITTERS := XLA_FLAGS=--xla_cpu_use_fusion_emitters=false
XLA_quick = JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(shell \
	($(OLD_EMITTERS) $(BIN)/python -c "import jax; jax.devices('cpu')" && echo $(OLD_EMITTERS)) 2>/dev/null)
# Idle BLAS threads spin, which starves the other worker.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# What `.ci/run` repeats on the newest JAX, as the whole suite twice would take it past an hour.
NUMERIC_TESTS := tests/engine tests/model tests/dueling tests/trace tests/training tests/promises \
	tests/routing/test_request.py tests/teach/test_lora.py

.PHONY: demo data docs test test-newest lint peers test-peers test-kernels bench programs \
	test-newest-numerics test-real llama

demo: $(VENV)/.core
	$(BIN)/cmfjax demo $(ARGS)

# The public data that configs/ reads.
data: $(VENV)/.core
	$(BIN)/python -m tools.datasets.download $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

test: $(VENV)/.test
	$(XLA_$(COMPILE)) $(PYTEST) -m "not ($(PEER_TESTS) or $(KERNEL_TESTS) or real)" $(ARGS)

# The same suite on Python 3.12, where nothing is pinned, so with the newest JAX.
test-newest: $(NEWER_PYTHON)
	$(MAKE) test PYTHON=$(NEWER_PYTHON) VENV=$(VENV)-newest

test-newest-numerics:
	$(MAKE) test-newest ARGS="$(NUMERIC_TESTS)"

test-real: $(VENV)/.test
	$(BIN)/pytest -m real tests/teach $(ARGS)

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The programs that cmfjax is compared with. Building cortiq needs cargo.
peers: $(VENV)/.test $(VENV)/.peers $(CORTIQ)

test-peers: $(VENV)/.test $(VENV)/.peers $(QUICK_CORTIQ) $(LLAMA)/bin/llama-bench
	CORTIQ=$(QUICK_CORTIQ) $(PYTEST) -m "$(PEER_TESTS)" $(ARGS)

llama: $(LLAMA)/.native

bench: peers llama
	$(BIN)/python -m tools.benchmarks.peers --peers $(PEERS) $(ARGS)

# Interprets the GPU kernels, compiles them for an H100, and runs on several CPU devices.
# It needs Linux, but no GPU.
test-kernels: $(VENV)/.test $(CUDA)/.done
	JAX_PLATFORMS=cpu PYTHONPATH=$(CUDA) \
		$(PYTEST) -m "$(KERNEL_TESTS)" tests/devices tests/kernels $(ARGS)

# Kept off the usual path, or every run of JAX would look for a GPU.
$(CUDA)/.done: $(VENV)/.core
	jax=$$($(BIN)/python -c "import jax; print(jax.__version__)") && \
	$(INSTALL) --no-deps --upgrade --target $(CUDA) \
		jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax nvidia-cuda-nvcc nvidia-nvvm
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.peers $(VENV)/.docs: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) --editable ".[$*]"
	touch $@

$(CORTIQ):
	$(INSTALL_CORTIQ) --root $(PEERS)

# Tests time nothing, and optimising all of cortiq takes longer than they do.
$(QUICK_CORTIQ):
	$(INSTALL_CORTIQ) --quiet --root $(PEERS)/quick --config profile.release.opt-level=0 \
		--config profile.release.package.cortiq-engine.opt-level=1

# What the tests need outside $(VENV), so it can be built while that is installed.
programs: $(NEWER_PYTHON) $(QUICK_CORTIQ) $(LLAMA)/bin/llama-bench

$(NEWER_PYTHON):
	micromamba create --quiet --yes --prefix $(PEERS)/python3.12 --channel conda-forge python=3.12

$(LLAMA)/bin/llama-bench:
	micromamba create --quiet --yes --prefix $(LLAMA) --channel conda-forge "llama.cpp=9222=cpu*"

# That package uses no AVX and gives large batches to a slow BLAS, which would flatter cmfjax. So
# its ggml is built again, as llama.cpp's own build would. The tag is the package's version of it.
$(LLAMA)/.native: $(LLAMA)/bin/llama-bench
	rm -rf $(LLAMA)/ggml
	git clone --quiet --depth 1 --branch v0.12.0 $(GGML_SOURCE) $(LLAMA)/ggml
	cmake -S $(LLAMA)/ggml -B $(LLAMA)/ggml/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DGGML_LLAMAFILE=ON -DCMAKE_SKIP_RPATH=ON
	cmake --build $(LLAMA)/ggml/build --target ggml --parallel 2
	install $(LLAMA)/ggml/build/src/libggml*.so.0.12.0 $(LLAMA)/lib
	touch $@
