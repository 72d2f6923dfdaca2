PYTHON ?= python3
BIN := .venv/bin
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)

# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: browser conform dist generated lint test

conform: .venv/installed  ## Judge every installed backend. ARGS="--level quick" passes options on.
	$(BIN)/opspec conform $(ARGS)

test: lint browser dist
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)
	$(BIN)/opspec conform --level quick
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
	$(BIN)/pip install --quiet torch==2.13.0 -e . -e plugins/opspec_cpu -e plugins/opspec_torch \
		-e plugins/opspec_hpu -e "plugins/opspec_tf[cpu]" -e "plugins/opspec_paddle[cpu]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
