"""Every code block in the docstrings, the README and the manual runs, and prints what it shows."""

import doctest
import importlib
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

PAGES = [zoo.ROOT / "README.md", *sorted(zoo.ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
DOCSTRINGS = [
    docstring
    for file in sorted(zoo.ROOT.glob("varpath/_[a-z]*.py"))
    for docstring in doctest.DocTestFinder().find(importlib.import_module(f"varpath.{file.stem}"))
    if docstring.examples
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(examples):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert runner.run(examples, clear_globs=False).failed == 0


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_docstring(docstring):
    docstring.globs = {"vp": vp, "var_util": vp.var_util, "jax": jax, "jnp": jnp, "np": np}
    check(docstring)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, monkeypatch):
    """A page's blocks share one namespace, which starts empty."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Dataclasses look up their module.
    names, targets = vars(module), (zoo.ROOT / "Makefile").read_text()
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "pycon":
            examples = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            check(examples)
            names |= examples.globs
        else:  # `.ci/run` runs the installs and the targets.
            assert language == "sh"
            assert all(f"\n{target}:" in targets for target in re.findall(r"make ([\w-]+)", code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
