PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt setup.py $(wildcard csrc/*.* csrc/cpu/*.*)

# For GPU images, and for the peers, which pin libraries that have no build for Python 3.15.
PYTHON_312 ?= PYENV_VERSION=3.12 python3.12

PEER_gpu-image := 'torch==2.11.*' 'triton==3.6.*' numpy numba pybind11 safetensors rich typer
PEER_recbole := recbole==1.2.1 numpy==1.26.4 pandas==2.3.3 setuptools==80.10.2
PEER_rectools := 'rectools[torch]==0.19.0' pyarrow==23.0.1
PEER_replay := 'replay-rec[torch]==0.22.0'

.PHONY: demo test lint benchmark extension gpu-check gpu-image-check

demo: .venv/installed
	$(BIN)/fastrec demo

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

SUITE := $(BIN)/python -m pytest -q benchmarks/suite.py --benchmark-columns median,iqr
benchmark: .venv/installed
	$(SUITE) --record cpu -k 'test_op and cpu'
	$(SUITE) --record models -k 'test_model and cpu'
	OMP_NUM_THREADS=1 $(SUITE) --record one-thread -k 'test_op and usual and cpu'
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
		$(SUITE) --record avx2 -k 'test_op and usual and cpu'
	$(BIN)/python -m benchmarks.report

# These two use the packages that $(PYTHON) already has, and no network.
extension:
	cmake --fresh -S . -B build/extension -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$(CURDIR)/fastrec" \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" \
		-Dpybind11_DIR="$$($(PYTHON) -m pybind11 --cmakedir)"
	cmake --build build/extension --parallel

gpu-check: extension
	$(PYTHON) -m benchmarks.gpu_check

# Without a GPU: the source imports, and the kernels compile, with a GPU image's older versions.
IMAGE_PYTHON := .peers/gpu-image/bin/python
gpu-image-check: .peers/gpu-image/installed
	$(IMAGE_PYTHON) -m compileall -q fastrec kernels benchmarks tests
	$(MAKE) extension PYTHON=$(IMAGE_PYTHON)
	$(IMAGE_PYTHON) -m benchmarks.gpu_check --help > /dev/null
	printf '%s\n' 'bf16 100' 'fp32 100' | TRITON_INTERPRET=0 \
		xargs -P 2 -L 1 $(IMAGE_PYTHON) -m tests.compile_kernels 90 > /dev/null

.venv/installed: pyproject.toml $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@

.peers/%/installed:
	$(PYTHON_312) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile $(PEER_$*)
	touch $@
