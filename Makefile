# `make run` and `make test` set up all that they need, in .venv and build.

PYTHON ?= python3
# A test worker or a clang-tidy takes up to 2 GiB. cmake/bound_jobs.cmake bounds the compilers likewise.
JOBS ?= $(shell awk -v cores=$$(nproc) '/^MemAvailable/ { n = int($$2 / 2097152); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)
PYTEST_FLAGS ?=
# For `make quick`: pytest's arguments, such as a file and -k WORD.
TESTS ?=
# For the sanitizers and the fuzzers: release 16 or newer.
CLANG ?= clang++
FUZZ_SECONDS ?= 300
# For `make wheel`: more arguments of `python -m build`.
WHEEL_FLAGS ?=

BUILD := build/release
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
# Packages are installed uncompiled. Without bytecode on disk, each process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

# Folders are listed too, so that deleting a file rebuilds.
CORE_SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake src $(wildcard include))
CXX_FILES := $(shell find src tests examples $(wildcard include) -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

CTEST = LD_LIBRARY_PATH="$$(dirname "$$(find -H "$$PWD/.venv" -name 'libnvrtc.so.*' -print -quit)")$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
  $(BIN)/ctest --parallel $(JOBS) --output-on-failure
CONFIGURE_SANITIZED = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=$(CLANG) \
  -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_CXX_FLAGS_SANITIZED='-O1 -g1' -DWARPWELD_TESTS=ON -DWARPWELD_FETCH_GOOGLETEST=ON

.PHONY: run quick test test-cpp test-python test-packages test-planted sanitize sanitize-address sanitize-thread fuzz
.PHONY: lint format wheel codegen-diff lock clean test-programs
.NOTPARALLEL:

run: .venv/.warpweld
	$(BIN)/python examples/quickstart.py

# Entries of both caches are keyed by all that made them, so they can outlive an edit.
quick: .venv/.warpweld-quick
	WARPWELD_CACHE_DIR=$(CURDIR)/build/cache/kernels TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/build/cache/traces \
	  $(BIN)/python -m pytest -q $(TESTS)

test: test-cpp test-python

test-cpp: test-programs
	$(CTEST) --test-dir $(BUILD) --timeout 300

# PYTEST_FLAGS=--gpu runs the same tests on a GPU.
test-python: .venv/.warpweld
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(PYTEST_FLAGS)

test-packages:
	tests/packages.sh $(PYTHON)

test-planted: .venv/.warpweld
	$(BIN)/python tests/planted_faults.py $(FAULTS)

sanitize: sanitize-address sanitize-thread

# One test forks beside a thread, which its child can never join. NVRTC is not instrumented.
sanitize-address sanitize-thread: sanitize-%: build/%/build.ninja
	$(BIN)/cmake --build build/$* --parallel $(JOBS)
	TSAN_OPTIONS=die_after_fork=0:report_thread_leaks=0:ignore_noninstrumented_modules=1 $(CTEST) --test-dir build/$* --timeout 3000

# An input that fails is saved in build/fuzz. The fuzzer runs it again if it is given the file.
fuzz: build/address/build.ninja build/fuzz/ptx build/fuzz/model
	$(BIN)/cmake --build build/address --parallel $(JOBS) --target ptx_fuzzer cache_fuzzer model_fuzzer
	for part in ptx cache model; do \
	  mkdir -p build/fuzz/$$part && TMPDIR=/dev/shm build/address/$${part}_fuzzer build/fuzz/$$part -artifact_prefix=build/fuzz/ \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=30 -verbosity=0 -print_funcs=0 -print_final_stats=1 || exit; \
	done

lint: test-programs
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD)

format: .venv/.packages
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Needs no PyTorch. From Python 3.12 on, the wheel also serves every later release.
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel/tools
	build/wheel/tools/bin/pip install --quiet --disable-pip-version-check auditwheel build patchelf
	build/wheel/tools/bin/python -m build --wheel --outdir build/wheel -Cwheel.py-api=cp312 $(WHEEL_FLAGS)
	PATH="$(CURDIR)/build/wheel/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# DIFF_FLAGS=--source shows the changed lines.
codegen-diff: .venv/.packages
	benchmarks/codegen_diff.sh "$$BASE" $(DIFF_FLAGS)

# Needs uv. Versions already in the lock file stay unless pyproject.toml rules them out.
lock:
	uv pip compile pyproject.toml --group dev --universal --python-version 3.10 --no-header --no-annotate \
	  --quiet --output-file requirements.lock

clean:
	rm -rf .venv build dist

.venv/.packages: requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "warpweld needs Python 3.10 or newer: name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@echo "Installing PyTorch and the tools. This downloads about 3 GB, once."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps -r requirements.lock
	touch $@

# The environment holds one of the two builds at a time.
.venv/.warpweld: BUILD_SETTINGS := --config-settings build-dir=$(BUILD)
.venv/.warpweld-quick: BUILD_SETTINGS := --config-settings build-dir=build/quick --config-settings cmake.build-type=Quick \
  --config-settings install.strip=false
.venv/.warpweld .venv/.warpweld-quick: .venv/.packages $(CORE_SOURCES)
	@echo "Compiling warpweld. The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation $(BUILD_SETTINGS) --editable .
	rm -f .venv/.warpweld .venv/.warpweld-quick
	touch $@

# In the module's build folder, so that the library is compiled once for both.
test-programs: .venv/.warpweld
	$(BIN)/cmake -S . -B $(BUILD) --log-level=WARNING -DWARPWELD_TESTS=ON -DWARPWELD_FETCH_GOOGLETEST=ON
	$(BIN)/cmake --build $(BUILD)

build/address/build.ninja: | .venv/.packages
	$(CONFIGURE_SANITIZED) -B $(@D) -DWARPWELD_SANITIZE=address,undefined

build/thread/build.ninja: | .venv/.packages
	$(CONFIGURE_SANITIZED) -B $(@D) -DWARPWELD_SANITIZE=thread

build/fuzz/ptx: | .venv/.warpweld
	$(BIN)/python -m tests.fuzz.ptx_seeds $@

build/fuzz/model: | .venv/.packages
	$(BIN)/python tests/fuzz/model_seeds.py $@
