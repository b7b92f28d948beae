PYTHON ?= python3
VENV ?= .venv
# Extras to install as well, such as EXTRAS=cuda or EXTRAS=tpu,tensorflow.
EXTRAS ?=
ARGS ?=

BIN := $(VENV)/bin
KERNEL := src/capsjax/_kernels/native
KERNEL_SOURCES := $(wildcard $(KERNEL)/*.h $(KERNEL)/*.cc $(KERNEL)/*.cu)
comma := ,
# One stamp file per installed extra, so that each target installs only what it needs, once.
installed = $(foreach extra,base $(subst $(comma), ,$(EXTRAS)) $(1),$(VENV)/.installed-$(extra))

.PHONY: install demo test test-whole test-all test-sanitized test-h100 lint docs bench model-h100 device-check
.NOTPARALLEL:

install: $(call installed)

demo: $(call installed)
	$(BIN)/capsjax train $(ARGS)

test: $(call installed,test)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not whole' $(ARGS)

test-whole test-all: export JAX2ONNX := $(abspath $(VENV))/jax2onnx
test-whole: $(call installed,test) $(VENV)/jax2onnx
	$(BIN)/python -m pytest -n 2 --dist loadfile -m whole $(ARGS)

test-all: $(call installed,test) $(VENV)/jax2onnx
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# The kernel's tests under AddressSanitizer and UBSan. It needs GCC on Linux.
test-sanitized: export CAPSJAX_KERNELS := $(abspath $(VENV))/sanitized
test-sanitized: $(call installed,test) $(VENV)/sanitized
	export LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 && \
	$(BIN)/python -c 'from capsjax._kernels import load_library; print(load_library("cpu").name)' && \
	$(BIN)/python -m pytest -n 2 --capture=sys -k 'not jax' \
		tests/kernels/test_values.py tests/kernels/test_rows.py tests/kernels/test_buffers.py $(ARGS)

# These two compile for an H100 without one.
test-h100 model-h100: export PYTHONPATH := $(abspath $(VENV))/h100
test-h100 model-h100: export JAX_PLATFORMS := cpu
test-h100: $(call installed,test) $(VENV)/h100
	$(BIN)/python -m pytest -n 2 tests/h100 $(ARGS)

model-h100: $(call installed) $(VENV)/h100
	$(BIN)/python -m experiments.h100

# It installs nothing: without .venv, it uses the packages that PYTHON has.
device-check: python := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
device-check:
	@test -e $(KERNEL)/baseline.so || $(python) $(KERNEL)/../_build.py || echo "Going on without."
	PYTHONPATH=src:$$PYTHONPATH $(python) -m experiments.device_check $(ARGS)

lint: $(call installed,dev backbone dicom nifti onnx)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES) tests/kernels/cuda/*.h
	$(BIN)/clang-tidy --quiet $(KERNEL)/cpu.cc -- -std=c++17 -Wall -Wextra \
		-isystem $$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')
	! command -v nvcc >/dev/null || nvcc -std=c++17 -arch=sm_90 --ptx -o /dev/null $(KERNEL)/cuda.cu \
		-isystem $$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')

docs: $(call installed,dev)
	$(BIN)/mkdocs build --strict

bench: $(call installed,bench)
	$(BIN)/python -m experiments.bench $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("capsjax needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Installing compiles the kernel, so it is done again when the kernel's sources change.
$(VENV)/.installed-base: pyproject.toml constraints.txt $(KERNEL_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

# An extra's packages alone, which spares compiling the kernel once for each.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; print(*extras["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install --quiet -c constraints.txt -r $@.txt
	@mv $@.txt $@

$(VENV)/sanitized: $(KERNEL_SOURCES) $(VENV)/.installed-base
	rm -rf $@ && CXXFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' \
		$(BIN)/python $(KERNEL)/../_build.py $@.unfinished
	@mv $@.unfinished $@

# Apart from the other packages, where JAX would look for a card at every start.
$(VENV)/h100: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt --no-deps --upgrade --target $@ \
		jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm \
		nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-runtime
	@touch $@

# Apart too, since it asks for an older Orbax that it does not use.
$(VENV)/jax2onnx: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt --no-deps --upgrade --target $@ \
		jax2onnx onnx-ir dm-pix einops sympy mpmath
	@touch $@
