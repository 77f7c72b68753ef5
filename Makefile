# With no PYTHON given, each target first installs what it needs into .venv, nvcc included.
#
#   make plugins [CUDA_HOME=/usr/local/cuda] [ARCHS="87 90"] [ONLY="nonzero|pad"]
#   make test | test-gpu | sanitize | fuzz | bench | bench-layers | sweep [PYTHON=python3] [ARGS=...]
#   make abi-check TENSORRT_INCLUDE_DIR=...

MAKEFLAGS += --no-print-directory
BUILD ?= build
JOBS ?= $(shell nproc)
TESTS ?= tests/gpu
# The folder of the full-size detector, which takes torchvision to export. Empty leaves it out.
FULL_SIZE ?= $(BUILD)/models

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

# A user's own toolkit needs only CMake; a user's own library needs no build.
TOOLS := $(if $(CUDA_HOME),,$(SETUP))
LIBRARY := $(if $(ONNX2TRT_PLUGINS_LIBRARY),,plugins)

SITE_PACKAGES = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
TOOLKIT = $(if $(CUDA_HOME),-DCUDA_HOME="$(CUDA_HOME)",-DCMAKE_PREFIX_PATH="$(SITE_PACKAGES)")
# CMake cannot change the compiler of a folder, so each toolkit has its own.
OBJECTS := $(BUILD)/cuda$(subst /,-,$(subst $() ,-,$(CUDA_HOME)))
CONFIGURE = cmake --log-level=WARNING $(TOOLKIT) -DARCHS="$(ARCHS)"
CONFIGURE_OURS = $(CONFIGURE) -S . -B $(OBJECTS) -DONLY="$(ONLY)"
C_SOURCES = $(shell find plugin_src examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PYTEST = $(PYTHON) -m pytest
ON_GPU = ONNX2TRT_PLUGINS_REQUIRE_GPU=1
SANITIZERS := $(addprefix sanitize-,memcheck racecheck initcheck synccheck)

.PHONY: plugins example asan test test-gpu sanitize $(SANITIZERS) fuzz bench bench-layers sweep abi-check lint

plugins: $(TOOLS)
	$(CONFIGURE_OURS)
	cmake --build $(OBJECTS) --parallel $(JOBS)
	rm -f onnx2trt_plugins/lib/*.so
	cmake --install $(OBJECTS) --prefix .

example: $(TOOLS)
	$(CONFIGURE) -S examples/custom_op -B $(OBJECTS)/example
	cmake --build $(OBJECTS)/example --parallel $(JOBS)

asan: plugins
	cmake --build $(OBJECTS) --parallel $(JOBS) --target onnx2trt_plugins_asan

test: $(SETUP) plugins example asan $(BUILD)/tensorrt-10 $(BUILD)/actionlint
	PATH="$$PATH:$(abspath $(BUILD))/actionlint/bin" \
	ONNX2TRT_PLUGINS_BUILD="$(abspath $(OBJECTS))" $(PYTEST) -n $(JOBS) $(ARGS)

test-gpu: $(SETUP) $(LIBRARY)
	$(ON_GPU) $(PYTEST) $(TESTS) $(ARGS)

sanitize: $(SANITIZERS)

# With host backtraces, each test takes longer than the one before.
$(SANITIZERS): sanitize-%: $(SETUP) $(LIBRARY)
	$(ON_GPU) ONNX2TRT_PLUGINS_SANITIZE=1 compute-sanitizer --tool $* --error-exitcode 1 \
		--show-backtrace device --target-processes all \
		$(PYTEST) -q $(TESTS) -m "not unsanitized" $(ARGS)

fuzz: $(SETUP)
	$(PYTHON) -m tests.fuzz --jobs $(JOBS) $(ARGS)

# ARGS choose among the kernels' cases.
bench: $(SETUP) $(LIBRARY) $(if $(ARGS),,bench-layers)
	$(PYTHON) -m benchmarks -o benchmarks/results.json $(ARGS)

bench-layers: $(SETUP) $(LIBRARY) $(addsuffix /faster_rcnn_r50.onnx,$(FULL_SIZE))
	$(PYTHON) -m benchmarks.layers $(FULL_SIZE) $(ARGS)

%/faster_rcnn_r50.onnx: | $(SETUP)
	$(PYTHON) models/export_detectors.py $* faster_rcnn_r50

sweep: $(SETUP) $(LIBRARY)
	$(PYTHON) -m benchmarks --sweep 52 -o benchmarks/sweep.json $(ARGS)

abi-check: $(TOOLS)
	$(if $(TENSORRT_INCLUDE_DIR),,$(error set TENSORRT_INCLUDE_DIR to the folder of NvInfer.h))
	$(CONFIGURE_OURS) -DTENSORRT_INCLUDE_DIR="$(abspath $(TENSORRT_INCLUDE_DIR))"
	cmake --build $(OBJECTS) --target abi_check
	$(OBJECTS)/abi_check

lint: $(SETUP)
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(C_SOURCES)
	mypy
	lint-imports

# The library is left to `make plugins`, which rebuilds only what has changed.
.venv/installed: pyproject.toml
	python3 -m venv .venv
	SKBUILD_WHEEL_CMAKE=false $(PYTHON) -m pip install --quiet -e ".[dev]"
	touch $@

# The oldest lean runtime on PyPI, beside the newest in .venv: their registries differ.
$(BUILD)/tensorrt-10: | $(SETUP)
	$(PYTHON) -m pip install --quiet --no-deps --target $@ \
		$(foreach part,libs bindings,"tensorrt-lean-cu13-$(part)==10.15.*; platform_machine=='x86_64'")

# Checks the example workflow. PyPI has no build of it, so without micromamba that test is skipped.
$(BUILD)/actionlint:
	-command -v actionlint || micromamba create --quiet --yes -p $(abspath $@) -c conda-forge actionlint
