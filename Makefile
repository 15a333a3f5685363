# Each target makes the virtual environment that it needs. For another Python: make test PYTHON=python3.13
PYTHON ?= python3
VENVS := .venv/$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

.PHONY: demo test test-floors lint examples test-pretrained bench docs clean

demo: $(VENVS)/examples/ready
	$(<D)/bin/python examples/quickstart.py

test: $(VENVS)/dev/ready
	$(<D)/bin/python -m pytest -q -n 2 --cov

test-floors: $(VENVS)/floors/pinned
	$(<D)/bin/python -m pytest -q -n 2

lint: $(VENVS)/dev/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports

# All but the two that download a model.
examples: $(VENVS)/examples/ready
	for script in $(filter-out %/load_pretrained.py %/lora.py,$(wildcard examples/*.py)); do \
		$(<D)/bin/python $$script || exit; \
	done

test-pretrained: $(VENVS)/dev+pretrained/ready
	$(<D)/bin/python -m pytest -q -s -m download

bench: $(VENVS)/bench/ready
	$(<D)/bin/python -m benchmarks

docs: $(VENVS)/docs/ready
	$(<D)/bin/mkdocs build --strict

clean:
	rm -rf .venv dist output site

# An environment is named after the extras in it.
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -e ".[$$(echo $* | tr + ,)]"
	touch $@

$(VENVS)/floors/pinned: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r tests/floors.txt -e ".[dev]"
	touch $@
