# Every target sets up what it needs. Downloads and compiled objects are cached under ~/.cache.
PYTHON ?= python3
# The newest that all the tests' libraries run on: MONAI 1.6 does not import on 2.16. To try another:
#   make test TORCH=torch==2.11.0 VENV=../old/venv BUILD=../old/build
TORCH ?= torch==2.15.*
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
# uv reads neither pip's settings nor, unless told to, the system's certificates.
INDEX := $(or $(PIP_INDEX_URL),$(shell $(PYTHON) -m pip config get global.index-url 2>/dev/null))
CERTIFICATES := $(or $(SSL_CERT_FILE),$(PIP_CERT),$(wildcard /etc/ssl/certs/ca-certificates.crt))
TRUST := $(if $(CERTIFICATES),SSL_CERT_FILE=$(CERTIFICATES))
INSTALL := $(TRUST) $(BIN)/uv pip install --quiet --python $(BIN)/python $(if $(INDEX),--index-url $(INDEX))
SOURCES := CMakeLists.txt $(shell find cmake include src python/binding -type f)
CXX_FILES := $(shell find benchmarks cmake examples include python src tests \
	-name '*.cpp' -o -name '*.h' -o -name '*.cu')

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
GIVEN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

.PHONY: setup demo demo-3d test test-all test-cpp test-python test-install wheel test-wheel sanitize lint format generate bench \
	bench-checkpoints bench-loading bench-largest bench-inputs bench-axes bench-stages bench-pipeline bench-links bench-convergence bench-forecasts \
	bench-papers bench-turns bench-host bench-allocators bench-kernels bench-scaling bench-ranks bench-gpu test-gpu gpu-build headers pictures clean
.NOTPARALLEL:

setup: $(VENV)/.installed

$(VENV)/.dependencies: pyproject.toml Makefile
	tools/system_packages.sh $(PYTHON)
	test -x $(BIN)/uv || { $(PYTHON) -m venv $(VENV) && $(BIN)/pip install --quiet uv; }
	$(INSTALL) '$(TORCH)' scikit-build-core -r pyproject.toml --all-extras
	@# Without bytecode, which uv does not write, importing torch takes twice as long.
	@$(BIN)/python -m compileall -qq -j $(JOBS) $(VENV)/lib >/dev/null 2>&1 || true
	touch $@

$(VENV)/.installed: $(VENV)/.dependencies $(SOURCES) $(BUILD)/.made
	@echo "Building the engine; the first time takes a few minutes."
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable . \
		--config-setting build-dir=$(abspath $(BUILD))/engine
	touch $@

$(BUILD)/.made:
	mkdir -p $(BUILD) && touch $@

# A rank for each GPU, or two on the CPU.
demo: setup
	ranks=$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)') && \
	OMP_NUM_THREADS=$$(( ($(JOBS) + ranks - 1) / ranks )) $(BIN)/torchrun --standalone \
		--nproc-per-node $$ranks examples/finetune.py $(ARGS)

# Without ARGS, a phantom that needs many times its budget.
demo-3d: setup
	$(BIN)/python examples/segment3d.py $(or $(ARGS),--size 160 --memory 192MiB --steps 12 --lr 0.03)

test: test-cpp test-python

# $(1): the build folder, $(2): sanitizers, $(3): more arguments for ctest.
define cpp_tests
	cmake -S . -B $(BUILD)/$(1) -G Ninja -DALIQUOT_ENGINE=OFF -DALIQUOT_TESTS=ON \
		-DALIQUOT_SANITIZE=$(2) --log-level=WARNING
	cmake --build $(BUILD)/$(1)
	ctest --test-dir $(BUILD)/$(1) --output-on-failure --no-tests=error --parallel $(JOBS) $(3)
endef

test-cpp: $(VENV)/.dependencies
	$(call cpp_tests,core,)

# Tests of whole jobs and of several hosts mostly wait, so those on one host's long-lived ranks run
# beside them.
POOLED := (ranks or cmake)
test-python: setup
	@# Hundreds of processes import these, and PYTHONDONTWRITEBYTECODE may be set.
	@$(BIN)/python -m compileall -q python tests/python
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	nice -n 3 $(BIN)/python -m pytest -m '$(POOLED) and not download' >$(BUILD)/pooled.log 2>&1 & \
	trap 'kill $$!' INT TERM; \
	$(BIN)/python -m pytest -m 'not $(POOLED) and not download'; jobs=$$?; \
	wait $$!; pooled=$$?; cat $(BUILD)/pooled.log; exit $$((jobs || pooled))
endif

# With every combination of ranks, stage and transport, and the long runs.
test-all: test-cpp setup
	$(BIN)/python -m pytest --exhaustive $(ARGS)

# These three take the torch that $(PYTHON) has, and install nothing. GPU=late or GPU=cpu tries the
# first or the second without one.
GPU ?= cuda
GPU_BUILD := $(abspath $(BUILD))/gpu
WITH_GPU_BUILD := PYTHONPATH=$(GPU_BUILD)/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
test-gpu bench-gpu gpu-build: export PATH := $(GIVEN_PATH)

# Each part builds for itself, and ends within 10 minutes. PART=shared-card runs one.
# The first cases run beside the build, so the simulated device must be there before.
PART ?= one-rank shared-card numbers
test-gpu: $(if $(filter late,$(GPU)),gpu-build)
	failed=0; for part in $(PART); do \
		$(PYTHON) tests/gpu/run.py $$part --device $(GPU) --build '$(MAKE) gpu-build' \
			--site $(GPU_BUILD)/site --simulator $(GPU_BUILD)/simulator \
			--results $(GPU_BUILD)/results $(ARGS) || failed=1; \
	done; exit $$failed

bench-gpu: gpu-build
	$(WITH_GPU_BUILD) benchmarks/peers.py --device $(GPU) bare fsdp2 aliquot-3 $(ARGS)

gpu-build:
	cmake -S . -B $(GPU_BUILD)/engine -DALIQUOT_CUDA=$(if $(filter cuda,$(GPU)),ON,OFF) --log-level=WARNING \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build $(GPU_BUILD)/engine
	mkdir -p $(GPU_BUILD)/site && cp -r python/aliquot $(GPU_BUILD)/site
	cmake --install $(GPU_BUILD)/engine --prefix $(GPU_BUILD)/site/aliquot >/dev/null
ifeq ($(GPU),late)
	cmake -S tests/device -B $(GPU_BUILD)/simulator --log-level=WARNING -UAliquot_DIR \
		-DCMAKE_PREFIX_PATH="$$($(WITH_GPU_BUILD) -c 'import aliquot; print(aliquot.cmake_prefix_path)')"
	cmake --build $(GPU_BUILD)/simulator
endif

# For a machine that has neither these two libraries nor a network: copy .headers there with the rest.
headers:
	tools/system_packages.sh $(PYTHON)
	mkdir -p .headers && cp -r /usr/include/nlohmann /usr/include/xxhash.h .headers

# A wheel in dist for each of PYTHONS, with the engine for all of TORCHES. It needs no `make setup`.
TORCHES ?= 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0 2.16.0
PYTHONS ?= $(PYTHON)
WHEEL_TOOLS := $(abspath $(BUILD))/wheel-tools
WITH_WHEEL_TOOLS := $(TRUST) $(if $(INDEX),UV_DEFAULT_INDEX=$(INDEX)) PATH="$(WHEEL_TOOLS)/bin:$$PATH"

$(WHEEL_TOOLS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(WHEEL_TOOLS) && $(WHEEL_TOOLS)/bin/pip install --quiet uv
	$(WITH_WHEEL_TOOLS) uv pip install --quiet --python $(WHEEL_TOOLS)/bin/python --group wheel
	touch $@

wheel: $(WHEEL_TOOLS)/.installed
	$(WITH_WHEEL_TOOLS) python tools/build_wheel.py $(TORCHES) --build $(BUILD) --reuse $(VENV) \
		--python $(foreach each,$(PYTHONS),$(or $(shell command -v $(each)),$(each))) $(ARGS)

WHEEL ?= $(wildcard dist/*.whl)
test-wheel: $(WHEEL_TOOLS)/.installed
	$(WITH_WHEEL_TOOLS) python tools/check_install.py wheel $(WHEEL) $(ARGS)

test-install:
	$(PYTHON) tools/check_install.py source --torch '$(TORCH)' $(ARGS)

comma := ,
sanitize: $(VENV)/.dependencies
	$(call cpp_tests,asan,address$(comma)undefined,--exclude-regex '^Scale')
	$(call cpp_tests,tsan,thread,--exclude-regex '^(Checkpoint|Negotiator|Safetensors|Scale)')

lint: setup
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python tools/check_folders.py
	$(BIN)/python tools/check_imports.py
	$(BIN)/python tools/tidy.py $(BUILD)

format: $(VENV)/.dependencies
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

# The docs' compatibility matrix and the options' stub, after a change in src/config.
generate: setup
	$(BIN)/python tools/generate.py

bench: setup
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-kernels:
	cmake -S . -B $(BUILD)/core -G Ninja -DALIQUOT_ENGINE=OFF -DALIQUOT_BENCHMARKS=ON --log-level=WARNING
	cmake --build $(BUILD)/core --target core_benchmarks
	$(BUILD)/core/benchmarks/cpp/core_benchmarks $(ARGS)

bench-turns: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/turns.py $(ARGS)

bench-host: setup
	$(BIN)/python benchmarks/host_time.py $(ARGS)

bench-allocators: setup
	$(BIN)/python benchmarks/allocators.py $(ARGS)

bench-scaling: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/scaling.py $(ARGS)

RANKS ?= 16
bench-ranks: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node $(RANKS) benchmarks/ranks.py

bench-checkpoints: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 \
		benchmarks/checkpoints.py --folder $(BUILD) $(ARGS)

bench-loading: setup
	$(BIN)/python benchmarks/loading.py $(ARGS)

bench-largest: setup
	$(BIN)/python benchmarks/largest.py --folder $(BUILD) $(ARGS)

bench-inputs: setup
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/inputs.py --folder $(BUILD) $(ARGS)

bench-axes: setup
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/axes.py $(ARGS)

bench-stages: setup
	$(BIN)/python benchmarks/stages.py $(ARGS)

bench-pipeline: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/pipelines.py $(ARGS)

bench-links: setup
	$(BIN)/python benchmarks/links.py $(ARGS)

bench-convergence: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/convergence.py $(ARGS)

bench-forecasts: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 \
		benchmarks/forecasts.py --folder $(BUILD) $(ARGS)

bench-papers: setup
	$(BIN)/python benchmarks/papers.py

pictures: setup
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 examples/pictures.py docs/images

clean:
	rm -rf $(BUILD) $(VENV)
