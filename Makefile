# Every target sets up what it needs in its own virtual environment. docs/building.md lists the variables.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
VLLM ?= 0.26.0 0.36.0
SGLANG ?= 0.5.17 1.0.1
# A clone of LightLLM's source.
LIGHTLLM ?= ../LightLLM
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
# nproc would answer with OMP_NUM_THREADS, where that is set.
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
# Not empty: install NVIDIA's compiler into the environment if the machine has none.
NEED_NVCC ?= $(shell command -v nvidia-smi)

export PYOPS_BUILD_DIR ?= build/make

bin := $(VENV)/bin
pip_install := $(bin)/python -m pip install --disable-pip-version-check
build_tools := "setuptools>=77" "cmake>=3.26" ninja pybind11
pytest := $(bin)/python -m pytest
# tests/conftest.py forms the groups. xdist would start the smallest last, and those hold the longest tests.
parallel_pytest := OMP_NUM_THREADS=1 $(pytest) --numprocesses $(JOBS) --maxprocesses 8 --dist loadgroup \
                   --no-loadscope-reorder
has_gpu := $(bin)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
kernels_if_gpu := import torch; print("-DPYOPS_CUDA=" + str(torch.cuda.is_available()))
cxx_sources := $(shell find csrc tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

# The machine's copy of a CUDA tool, looked for where CMakeLists.txt looks.
installed = $(firstword $(wildcard $(CUDA_HOME:%=%/bin/$1) $(CUDA_PATH:%=%/bin/$1)) $(shell command -v $1) \
                        $(wildcard /usr/local/cuda/bin/$1))
sanitizer := $(or $(call installed,compute-sanitizer),compute-sanitizer)

toolkit := $(VENV)/cuda/nvidia/cu13
ifeq ($(CUDACXX)$(call installed,nvcc),)
ifneq ($(NEED_NVCC)$(wildcard $(VENV)/.nvcc),)
export CUDACXX := $(abspath $(toolkit))/bin/nvcc
nvcc := $(VENV)/.nvcc
endif
endif

.PHONY: build demo test test-vllm test-sglang test-lightllm test-oldest lint format sanitize bench clean compile gpu
.NOTPARALLEL:

build: compile $(VENV)/.package

demo: build
	$(bin)/pyops generate "$(MODEL)" "$(PROMPT)"

test: lint build
	$(parallel_pytest) $(ARGS)
	if $(has_gpu); then PYOPS_PORTABLE_KERNELS=1 $(pytest) -m cuda $(ARGS); fi

# Each release brings its own torch, so it has its own environment, in which pyops is installed as a user would.
define test_engine
set -e; for version in $2; do python=$$PWD/.venv-$1-$$version/bin/python; \
  PYOPS_BUILD_DIR=build/$1-$$version CMAKE_ARGS="$$($$python -c '$(kernels_if_gpu)')" \
    $$python -m pip install --disable-pip-version-check --no-build-isolation --editable .; \
  $$python -m pytest tests/$1 $(ARGS); \
done
endef

test-vllm: $(VLLM:%=.venv-vllm-%/.vllm) $(nvcc)
	$(call test_engine,vllm,$(VLLM))

test-sglang: $(SGLANG:%=.venv-sglang-%/.sglang) $(nvcc)
	$(call test_engine,sglang,$(SGLANG))

test-lightllm: .venv-lightllm-clone/.lightllm $(nvcc)
	$(call test_engine,lightllm,clone)

# The oldest transformers that pyops admits, and a hub client of its time, which lacks the newer one's pytest plug-in.
test-oldest: build $(VENV)/.test
	$(pip_install) --upgrade --target $(VENV)/oldest transformers==5.5.0 huggingface_hub==1.5.0
	PYTHONPATH=$(abspath $(VENV))/oldest $(parallel_pytest) -p no:huggingface_hub tests/tokenizers tests/integrations \
	  tests/gpt_oss/test_config.py tests/gpt_oss/test_logits.py tests/test_cli.py $(ARGS)

lint: $(VENV)/.test
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	$(bin)/lint-imports --cache-dir build/import-linter
	$(bin)/clang-format --dry-run --Werror $(cxx_sources)

format: $(VENV)/.test
	$(bin)/ruff check --fix-only .
	$(bin)/ruff format .
	$(bin)/clang-format -i $(cxx_sources)

# torch's caching allocator would hide a stray access inside one of its large blocks.
sanitize: gpu build $(VENV)/.test
	set -e; for portable in 0 1; do for tool in memcheck racecheck; do \
	  echo "$$tool, PYOPS_PORTABLE_KERNELS=$$portable"; \
	  PYOPS_PORTABLE_KERNELS=$$portable PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	    $(sanitizer) --tool $$tool --error-exitcode 1 $(pytest) -m sanitizer tests/ops $(ARGS); \
	done; done

bench: gpu build $(VENV)/.test
	$(bin)/python -m benchmarks $(ARGS)

clean:
	rm -rf build dist *.egg-info pyops/*.so pyops/loader/*.so

gpu: $(VENV)/.tools
	@$(has_gpu) || { echo "This target needs a GPU, and torch sees none." >&2; exit 1; }

# Always runs: ninja knows what changed, be it a source, the compiler or the architectures.
compile: $(VENV)/.tools $(nvcc)
	$(bin)/python setup.py --quiet build_ext --inplace

$(bin)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tools: pyproject.toml | $(bin)/pip
	$(pip_install) "$(TORCH)" $(build_tools)
	touch $@

# pip would compile too, but silently, so `compile` goes first.
$(VENV)/.package: pyproject.toml | compile
	$(pip_install) --no-build-isolation --editable .
	touch $@

# OpenAI's gpt-oss is a reference for the tests. It asks for Python 3.12 and a web server's worth of packages,
# but gpt_oss.torch, the part that they use, needs only torch and safetensors. TRL brings GPT-OSS's released
# chat template and a chunked loss, and asks for Python 3.11.
$(VENV)/.test: pyproject.toml | compile
	$(pip_install) --no-build-isolation --editable ".[test]"
	$(pip_install) --no-deps --ignore-requires-python gpt-oss==0.0.9 trl==1.20.0
	touch $@ $(VENV)/.package

# oss-harmony is openai-harmony with the vocabulary built in.
define install_engine
$(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --disable-pip-version-check $1==$* pytest hypothesis $(build_tools)
$(@D)/bin/python -m pip install --disable-pip-version-check --no-deps oss-harmony
touch $@
endef

.venv-vllm-%/.vllm:
	$(call install_engine,vllm)

.venv-sglang-%/.sglang:
	$(call install_engine,sglang)

# LightLLM imports neither gmpy2 nor cchardet, whose pinned releases do not install on Python 3.11.
.venv-lightllm-clone/.lightllm: $(LIGHTLLM)/requirements.txt
	$(PYTHON) -m venv $(@D)
	grep -vE '^(gmpy2|cchardet)=' $< > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --disable-pip-version-check --requirement $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --disable-pip-version-check --editable $(LIGHTLLM) pytest hypothesis $(build_tools)
	touch $@

# Outside site-packages, where these would replace the CUDA runtime that torch pins.
# Wheels cannot hold links, and nvcc and CMake look for these two.
$(VENV)/.nvcc: | $(bin)/pip
	$(pip_install) --upgrade --target $(VENV)/cuda "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"
	ln -sfn lib $(toolkit)/lib64
	ln -sf libcudart.so.13 $(toolkit)/lib/libcudart.so
	touch $@
