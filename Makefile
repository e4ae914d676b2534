PYTHON ?= python3
NEWER_PYTHON ?= python3.12
TORCH ?= torch==2.13.0
CLANG ?= clang++
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(wildcard ifrt_py/runtime/cpp/* profiling/*/cpp/* backends/*/cpp/*.* backends/ifrt_xla/cpp/*/* backends/ifrt_xla/include/*/*)
RUNTIME_TESTS := $(addprefix tests/,backend core $(addprefix runtime/,execution events test_client.py test_executable.py test_result.py))
CUDA_PACKAGES := $(addsuffix ==0.11.2,jax jax-cuda13-plugin jax-cuda13-pjrt) nvidia-cuda-nvcc nvidia-nvvm
CUDA_PACKAGES += nanobind scikit-build-core pytest-timeout pytest-xdist
TORCH_PACKAGES := $(TORCH) "transformers>=5" fastapi psutil pytest-timeout uvicorn
CLANG_PACKAGES := flatbuffers psutil pytest-timeout
NEWEST_PACKAGES := "jax>=0.12.2,<0.13" equinox flatbuffers flax psutil pytest-timeout pytest-xdist
CLANG_TESTS := $(RUNTIME_TESTS) tests/onnx_backend/test_calls.py $(addprefix tests/xla/,packing test_instrument.py test_options_inside.py)
PURE_TESTS := $(RUNTIME_TESTS) tests/xla/test_options_inside.py tests/profiling/test_host_causes.py tests/onnx_backend/test_calls.py
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# The tests start many interpreters, each of which would otherwise compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo serve chat test test-long test-pure test-iree lint bench
.PHONY: test-install soak fuzz sanitize test-clang test-newest matrix test-transformers test-cuda gpu-check
.PHONY: onnx-demo test-torch bench-torch test-onnx-nodes planted-bugs

help: ## List these commands
	@grep -hE '^[a-z-]+:.*##' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 18

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ifrt-py needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that the demo does not wait for the tools of development.
$(VENV)/installed-%: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]" $(INSTALL_ARGS)
	@touch $@

demo: $(VENV)/installed-examples ## Embed sentences and show each request's ops (ARGS="--model DIR")
	$(BIN)/python -m examples.minilm $(ARGS)

serve: $(VENV)/installed-server ## Serve embeddings on http://127.0.0.1:8000 (ARGS="--help")
	$(BIN)/ifrt serve --embeddings sentence-transformers/all-MiniLM-L6-v2 --http 8000 --timeout 10 --max-waiting 256 $(ARGS)

chat: $(VENV)/installed-server ## Serve a chat model on http://127.0.0.1:8000 (ARGS="--help")
	$(BIN)/ifrt serve --chat HuggingFaceTB/SmolLM2-135M-Instruct --http 8000 --max-waiting 64 --tenant-header X-Tenant $(ARGS)

test: $(VENV)/installed-dev ## Run the tests, less the long ones (ARGS go to pytest)
	$(PYTEST) -m "not long" $(ARGS)

test-long: $(VENV)/installed-dev ## Run the rest: every op case, the longer property tests, a wheel
	$(PYTEST) -m long $(ARGS)

test-pure: $(VENV)/installed-dev ## Run the runtime's tests without the C++ extensions (ARGS=tests/xla adds more)
	IFRT_NO_NATIVE=1 $(PYTEST) -m "not slow and not model and not long" $(PURE_TESTS) $(ARGS)

test-iree: $(VENV)/installed-dev ## Run every op case on IREE, of which `test` takes a sample
	IFRT_THOROUGH=1 $(BIN)/python -m pytest tests/iree $(ARGS)

planted-bugs: $(VENV)/installed-dev ## Plant bugs in a backend, and see that the suite catches each (ARGS=matmul)
	PYTHONPATH=tests $(BIN)/python -m planted_bugs $(ARGS)

lint: $(VENV)/installed-dev ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev ## Measure against jax.jit and ONNX Runtime (ARGS names benchmarks)
	$(BIN)/python -m benchmarks $(ARGS)

test-install: $(VENV)/installed-dev ## Install from a wheel, an sdist and git, and run each
	IFRT_THOROUGH=1 IFRT_NEWER_PYTHON=$(NEWER_PYTHON) $(BIN)/python -m pytest tests/packaging $(ARGS)

soak: $(VENV)/installed-dev ## Do everything at once for ten minutes (ARGS="--seconds 3600")
	PYTHONPATH=tests $(BIN)/python -m stress.soak $(ARGS)

fuzz: $(VENV)/installed-dev ## Feed damaged input to each reader (ARGS="--seconds 600 ledger")
	PYTHONPATH=tests $(BIN)/python -m stress.fuzz $(ARGS)

sanitize: ## Run the native code under AddressSanitizer and ThreadSanitizer
	tools/sanitize address $(ARGS)
	tools/sanitize thread $(ARGS)

# Apart from the rest, which keep the extensions that the default compiler built.
.venv-clang/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-clang
	CXX=$(CLANG) .venv-clang/bin/python -m pip install --editable ".[onnx,prometheus,testing]" $(CLANG_PACKAGES) $(INSTALL_ARGS)
	@# An install goes on without the extensions if they fail to build.
	.venv-clang/bin/python -c 'import ifrt_py._native, ifrt_xla._native, ifrt_onnxruntime._native, ifrt_profiling._native'
	@touch $@

test-clang: .venv-clang/installed ## Build the extensions with clang, and run the tests that use them
	.venv-clang/bin/python -m pytest -m "not slow and not model" $(or $(ARGS),$(CLANG_TESTS))

# Apart from the rest, as the newest jax needs a newer Python.
.venv-newest/installed: pyproject.toml $(NATIVE)
	$(NEWER_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --editable ".[onnx,prometheus,testing]" $(NEWEST_PACKAGES) $(INSTALL_ARGS)
	@touch $@

test-newest: .venv-newest/installed ## Run the runtime's and XLA's tests on the newest jax (needs NEWER_PYTHON)
	$(subst $(BIN),.venv-newest/bin,$(PYTEST)) -m "not slow and not model and not long" $(RUNTIME_TESTS) tests/runtime/test_jit.py tests/xla --ignore tests/xla/packing $(ARGS)

matrix: ## Run the tests on each supported jax (needs python3.11 and NEWER_PYTHON)
	$(MAKE) test VENV=.venv-jax0.10 PYTHON=python3.11 INSTALL_ARGS='"jax==0.10.2"'
	$(MAKE) test VENV=.venv-jax0.11 PYTHON=$(NEWER_PYTHON) INSTALL_ARGS='"jax==0.11.*"'
	$(MAKE) test VENV=.venv-jax0.12 PYTHON=$(NEWER_PYTHON) INSTALL_ARGS='"jax>=0.12.2,<0.13"'

# Apart from the rest, as transformers needs an older tokenizers than the examples do.
.venv-torch/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --editable ".[torch,testing]" $(TORCH_PACKAGES) $(INSTALL_ARGS)
	@touch $@

onnx-demo: .venv-torch/installed ## Serve an ONNX file and a PyTorch module, and explain a request
	.venv-torch/bin/python -m examples.onnx_and_torch

test-torch: .venv-torch/installed ## Run the tests that need PyTorch
	.venv-torch/bin/python -m pytest tests/pytorch $(ARGS)

bench-torch: .venv-torch/installed ## Measure what instrument adds to PyTorch, and how much op time has a name
	.venv-torch/bin/python -m benchmarks libraries torch_names

test-onnx-nodes: $(VENV)/installed-dev ## Run onnx's node tests, through us and on ONNX Runtime itself
	PYTHONPATH=tests $(BIN)/python -m onnx_nodes $(ARGS)

test-transformers: $(VENV)/installed-dev .venv-torch/installed ## Check served checkpoints against transformers and sentence-transformers
	.venv-torch/bin/python -m pip install --quiet sentence-transformers
	IFRT_TRANSFORMERS_PYTHON=.venv-torch/bin/python $(BIN)/python -m pytest tests/server/models/test_against_transformers.py $(ARGS)

.venv-cuda/installed: pyproject.toml $(NATIVE)
	$(NEWER_PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --editable ".[testing]" $(CUDA_PACKAGES) $(INSTALL_ARGS)
	@touch $@

test-cuda: .venv-cuda/installed ## Compile for an H100 without one, and check attribution (needs NEWER_PYTHON)
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m pytest -n auto --maxprocesses 4 tests/cuda $(ARGS)
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m pytest tests/test_gpu_check.py -k whole

gpu-check: $(VENV)/installed-dev ## Check this environment on a GPU, into out/gpu-check.json
	$(BIN)/python tools/gpu-check --installed out $(ARGS)
