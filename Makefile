PYTHON ?= python3
BIN := .venv/bin
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)

# Modules are compiled as they are first imported. The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: browser conform dist generated lint quick-cases quick-scenarios test

conform: .venv/installed  ## Judge every installed backend. ARGS="--level quick" passes options on.
	$(BIN)/opspec conform $(ARGS)

test:
	$(MAKE) -j 2 --output-sync browser lint dist
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)
	$(MAKE) -j 2 --output-sync quick-cases quick-scenarios

quick-cases: .venv/installed
	$(BIN)/opspec conform --level quick

quick-scenarios: .venv/installed
	$(BIN)/opspec conform --scenario all --level quick

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser:  ## The tests open the HTML report in Chromium.
	command -v chromium >/dev/null || (apt-get -qq update && apt-get -qq install chromium >/dev/null)

dist: .venv/installed-dev  ## Build an sdist of each distribution, and a wheel from that.
	rm -rf dist
	for project in $(dir $(PROJECTS)); do \
		$(BIN)/python -m build -qq --no-isolation --outdir dist $$project || exit; \
	done

generated: .venv/installed-dev  ## Write the type stub, the operator reference and the public names.
	$(BIN)/python scripts/generate.py

.venv/installed: $(PROJECTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 -e . -e plugins/opspec_cpu -e plugins/opspec_torch \
		-e plugins/opspec_hpu -e "plugins/opspec_tf[cpu]" -e "plugins/opspec_paddle[cpu]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@
