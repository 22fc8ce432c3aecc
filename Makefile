# Needs Rust, g++ and Python 3.10 or later. Everything else is installed under build/.
# docs/development.md describes the targets.

PYTHON ?= python3
TORCH_VERSIONS := 2.11 2.16
# Linters, the demo and the benchmarks run on this one.
TORCH ?= $(firstword $(TORCH_VERSIONS))

UV := build/tools/bin/uv
BIN := build/torch-$(TORCH)/bin
INSTALLED := build/torch-$(TORCH)/installed
ENVIRONMENTS := $(sort $(foreach version,$(TORCH_VERSIONS) $(TORCH),build/torch-$(version)/installed))
TORCH_TESTS := $(addprefix test-torch-,$(sort $(TORCH_VERSIONS) $(TORCH)))
ANY_TORCH := $(BIN)/python -m pytest -q -p no:cacheprovider --durations=10 -m 'any_torch and not slow'
FINDINGS_TESTS := $(addprefix tests/python/,anatomy cases causes harm monitor stores)
# Stack capture is also tested on these.
OTHER_PYTHONS := build/python-3.14t/bin/python
export TEST_PYTHONS ?= $(subst $() ,:,$(abspath $(OTHER_PYTHONS)))
# For `make wheel`. conda and mamba work too.
CONDA ?= micromamba
MANYLINUX := build/manylinux
MANYLINUX_TOOLS := $(abspath $(MANYLINUX))/bin/x86_64-conda-linux-gnu-
CXX_FILES = $(shell find cuda benches tests include -name '*.cpp' -o -name '*.h' -o -name '*.c' 2>/dev/null)

unexport CAULK
# Without cached bytecode torch imports three times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo library packages wheel format lint test test-any-torch test-any-torch-findings test-any-torch-rest test-rust test-install test-slow test-wheel test-matrix soak bench bench-docs accuracy peaks $(TORCH_TESTS)

demo: $(INSTALLED) library
	CAULK=1 CAULK_DIR=build/demo-reports $(BIN)/python examples/leaky_training.py

library:
	cargo build --release --locked
	install $${CARGO_TARGET_DIR:-target}/release/libcaulk.so python/caulk/libcaulk.so

# auditwheel refuses a library that needs more than the tag promises.
wheel: $(MANYLINUX)/installed | $(UV)
	CXX=$(MANYLINUX_TOOLS)g++ CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$(MANYLINUX_TOOLS)gcc \
		CARGO_TARGET_DIR=target/manylinux $(UV) build --quiet --wheel --clear --out-dir build/untagged
	$(UV) tool run --quiet --with patchelf auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
		--wheel-dir dist build/untagged/*.whl
	$(UV) build --quiet --sdist --out-dir dist

format: $(INSTALLED)
	cargo fmt
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

lint: $(INSTALLED)
	cargo fmt --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/shellcheck .ci/* cuda/sim/run
	$(BIN)/mypy
	cargo clippy --locked --all-targets -- -D warnings

# The suites are independent and mostly use one core each. All of them run even if one fails.
# Rust is built first, while the packages download. The longest suite starts first, and beside it the Rust tests,
# whose build the next one needs.
test:
	$(MAKE) --no-print-directory --jobs=2 packages library
	$(MAKE) --no-print-directory $(ENVIRONMENTS) $(OTHER_PYTHONS)
	$(MAKE) --no-print-directory --keep-going --jobs=$$(nproc) --output-sync=target \
		test-any-torch-findings test-rust test-any-torch-rest $(TORCH_TESTS) test-install lint --old-file=library

packages: $(ENVIRONMENTS:installed=packages)

test-rust:
	cargo test --locked

test-install: $(INSTALLED) library
	$(BIN)/python -m pytest -q -p no:cacheprovider tests/python/install

test-slow: $(INSTALLED) $(OTHER_PYTHONS) library
	$(BIN)/python -m pytest -q -p no:cacheprovider --durations=10 -m slow

test-wheel: $(INSTALLED) wheel
	$(BIN)/python -m pytest -q -p no:cacheprovider --soak tests/python/install/test_manylinux.py

$(TORCH_TESTS): test-torch-%: build/torch-%/installed $(OTHER_PYTHONS) library
	.ci/test-torch build/torch-$* -m 'not any_torch and not slow'

# In two halves, since as one it would leave the other cores idle at the end.
test-any-torch: test-any-torch-findings test-any-torch-rest

test-any-torch-findings: $(INSTALLED) $(OTHER_PYTHONS) library
	$(ANY_TORCH) $(FINDINGS_TESTS)

test-any-torch-rest: $(INSTALLED) $(OTHER_PYTHONS) library
	$(ANY_TORCH) $(addprefix --ignore=,tests/python/install $(FINDINGS_TESTS))

test-matrix: $(UV) $(OTHER_PYTHONS) library
	UV=$(UV) .ci/test-matrix $(ONLY)

soak: $(INSTALLED) $(OTHER_PYTHONS) library wheel
	PROPTEST_CASES=20000 cargo test --locked --test pool --test trace
	PROPTEST_CASES=20000 cargo test --locked --lib settings
	$(BIN)/python -m pytest -q -p no:cacheprovider --soak --durations=0 -rP

bench: $(INSTALLED) library
	$(BIN)/python -m benches.compare $(ONLY)

bench-docs: $(INSTALLED) library
	$(BIN)/python -m benches.compare --update-docs $(ONLY)

accuracy: build/accuracy/installed library
	build/accuracy/bin/python -m benches.accuracy --keep build/accuracy/output $(ONLY)

peaks: build/accuracy/installed library
	build/accuracy/bin/python -m benches.peaks --keep build/accuracy/peaks $(ONLY)

build/accuracy/installed: benches/accuracy/requirements.txt hatch_build.py python/caulk.pth | $(UV)
	$(UV) venv --quiet --allow-existing --python build/tools/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --requirements $< --reinstall-package caulk --editable .
	touch $@

# GCC 9 is the oldest that rustc can link with, so it asks the least of the C++ runtime that torch has loaded.
# conda's GCC would also write its own folder into the library's search path.
$(MANYLINUX)/installed:
	$(CONDA) create --yes --quiet --channel conda-forge --prefix $(abspath $(@D)) \
		gxx_impl_linux-64=9 sysroot_linux-64=2.28 >/dev/null
	sed -i 's/%{!static:-rpath [^}]*}//' $(@D)/lib/gcc/*/*/specs
	touch $@

$(UV):
	$(PYTHON) -m venv build/tools
	build/tools/bin/python -m pip install --quiet uv

build/python-%/bin/python: | $(UV)
	UV=$(UV) .ci/install-python $*

.PRECIOUS: build/torch-%/packages
build/torch-%/packages: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python build/tools/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --group test --group lint --group bench 'torch==$*.*'
	touch $@

build/torch-%/installed: build/torch-%/packages hatch_build.py python/caulk.pth
	$(UV) pip install --quiet --python $(@D) --reinstall-package caulk --editable .
	touch $@
