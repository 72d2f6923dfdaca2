PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
UV := $(BIN)/uv pip install --quiet --python .venv
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)

# What each framework adds to the core and the SIMD kernels.
CORE := -e . -e plugins/opspec_cpu
PyTorch := torch==$(TORCH) -e plugins/opspec_torch -e plugins/opspec_hpu
TensorFlow := -e "plugins/opspec_tf[cpu]"
Paddle := -e "plugins/opspec_paddle[cpu]"
FRAMEWORKS := PyTorch TensorFlow Paddle

# Stamps of what is installed. They are made again when another version of PyTorch is asked for.
INSTALLED := .venv/installed-$(TORCH)
DEV := $(INSTALLED)/dev

# Modules are compiled as they are first imported. The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: browser conform dist emulator extended generated lint neon quick-cases quick-scenarios \
	test test-all versions

conform: $(addprefix $(INSTALLED)/,$(FRAMEWORKS))  ## Judge every backend. ARGS="--level quick" passes options on.
	$(BIN)/opspec conform $(ARGS)

test: $(DEV)  ## The linters, the tests, and every backend at the quick level.
	$(MAKE) -j 2 --output-sync quick-cases quick-scenarios lint browser ARGS=
	$(PYTEST) -m "not extended" $(ARGS)

test-all: $(DEV)  ## What `make test` leaves out: packaging, other versions and emulation.
	$(MAKE) -j 2 --output-sync neon extended ARGS=
	$(MAKE) versions ARGS=

extended: dist
	$(PYTEST) -m extended --ignore tests/test_versions.py $(ARGS)

versions: $(DEV)  # Apart, so that each of its two long tests has a core.
	$(BIN)/pytest -n 2 tests/test_versions.py $(ARGS)

neon: $(DEV) emulator  ## The SIMD kernels for Arm, under QEMU. It needs micromamba.
	scripts/neon.sh .venv/neon --level quick --jobs 1 $(ARGS)

quick-cases: $(DEV)
	$(BIN)/opspec conform reference cpu torch tf paddle --level quick --jobs 1

quick-scenarios: $(DEV)
	$(BIN)/opspec conform torch tf paddle --scenario all --level quick

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser:  ## The tests open the HTML report in Chromium.
	command -v chromium >/dev/null || (apt-get -qq update && apt-get -qq install chromium >/dev/null)

emulator:
	command -v qemu-aarch64-static >/dev/null || \
		(apt-get -qq update && apt-get -qq install qemu-user-static >/dev/null)

dist: $(DEV)  ## Build an sdist of each distribution, and a wheel from that.
	rm -rf dist
	for project in $(dir $(PROJECTS)); do \
		$(BIN)/python -m build -qq --no-isolation --outdir dist $$project || exit; \
	done

generated: $(DEV)  ## Write the type stub, the manual's tables and the public names.
	$(BIN)/python scripts/generate.py

$(INSTALLED)/venv:
	$(PYTHON) -m venv .venv
	rm -rf .venv/installed*
	mkdir $(@D)
	touch $@

$(INSTALLED)/core: $(INSTALLED)/venv $(PROJECTS)
	$(PIP) $(CORE)
	touch $@

# Not every platform has every framework. One that is left out is tried again the next time. A
# version of PyTorch that the user has named is not left out.
$(addprefix $(INSTALLED)/,$(FRAMEWORKS)): $(INSTALLED)/core
	@echo "Installing $(@F)."
	@$(PIP) $($(@F)) && touch $@ || { \
		echo "Left out: $(@F), which pip could not install on $$(uname -sm)." >&2; \
		[ $(@F) != PyTorch ] || [ "$(origin TORCH)" = file ]; }

# The tests need them all. uv is several times quicker, but pip finds a CPU build of PyTorch if
# it has been told of one.
$(DEV): $(INSTALLED)/venv $(PROJECTS)
	$(PIP) uv torch==$(TORCH)
	$(UV) $(CORE) $(foreach name,$(FRAMEWORKS),$($(name)))
	$(UV) -e ".[dev]"  # Apart, since a CUDA build of PyTorch asks for another Triton.
	cd $(@D) && touch core && touch $(FRAMEWORKS) dev
