# Each target makes the virtual environment that it needs. For another Python: make test PYTHON=python3.13
PYTHON ?= python3
VENVS := .venv/$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

# Compiling every module of every package would take longer than the rest of an install.
# Those that are imported are compiled once, if Python may write them.
unexport PYTHONDONTWRITEBYTECODE
PIP := -m pip install --quiet --disable-pip-version-check --no-compile
# The tests whose outcome depends on the version of JAX, Flax, NumPy, orjson or Python.
BY_VERSION := tests/test_core tests/test_select tests/test_stored_data*.py tests/test_var_util.py \
	tests/test_trace/test_rules/test_primitives.py tests/test_trace/test_analysis/test_draws.py tests/test_trace/test_analysis/test_state.py \
	tests/test_trace/test_replay/test_counts.py tests/test_trace/test_replay/test_export.py \
	tests/test_trace/test_take_fn.py tests/test_trace/test_unit_activations.py \
	tests/test_trace/test_find_units.py tests/test_measure/test_range.py tests/test_roles/test_weights.py \
	tests/test_json/test_reading.py tests/test_json/test_writing.py tests/test_convert/test_transfer.py \
	tests/test_edits/test_kernel_layouts.py tests/test_roles/test_every_optimizer.py \
	tests/test_units/test_take.py tests/test_vector/test_kernels.py
DOWNLOADING := %/load_pretrained.py %/lora.py %/prune_language_model.py
OPTIMISED := JAX_DISABLE_MOST_OPTIMIZATIONS=0

.PHONY: demo test test-optimised test-floors test-newest lint examples test-pretrained bench docs clean

demo: $(VENVS)/examples/ready
	$(<D)/bin/python examples/quickstart.py

test: $(VENVS)/dev/ready
	$(<D)/bin/python -m pytest -q -n 2 --cov

# The other targets turn most of XLA's optimisations off, since that makes the tests faster.
test-optimised: $(VENVS)/dev/ready
	$(OPTIMISED) XLA_FLAGS= $(<D)/bin/python -m pytest -q -n 2

test-floors: $(VENVS)/floors/pinned
	$(OPTIMISED) $(<D)/bin/python -m pytest -q -n 2 $(BY_VERSION)

test-newest: $(VENVS)/test/ready
	$(OPTIMISED) $(<D)/bin/python -m pytest -q -n 2 $(BY_VERSION)

lint: $(VENVS)/dev/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports

# All but those that download a model.
examples: $(VENVS)/examples/ready
	for script in $(filter-out $(DOWNLOADING),$(wildcard examples/*.py)); do \
		$(<D)/bin/python $$script || exit; \
	done

test-pretrained: $(VENVS)/dev+pretrained/ready
	$(<D)/bin/python -m pytest -q -s -m download

bench: $(VENVS)/bench/ready
	$(<D)/bin/python -m benchmarks

docs: $(VENVS)/dev/ready
	$(<D)/bin/mkdocs build --strict

clean:
	rm -rf .venv dist output site

# An environment is named after the extras in it.
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -e ".[$$(echo $* | tr + ,)]"
	touch $@

$(VENVS)/floors/pinned: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r tests/floors.txt -e ".[test]"
	touch $@
