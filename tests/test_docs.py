"""Every code block in the docstrings, the README and the manual runs, and prints what it shows."""

import ast
import doctest
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

PAGES = [*sorted(zoo.ROOT.glob("*.md")), *sorted(zoo.ROOT.glob("[de]*/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# Read from the source, since doctest's finder skips a name whose `__module__` is the public one.
DOCSTRINGS = [
    doctest.DocTestParser().get_doctest(
        text, {}, f"{file.stem}.{getattr(node, 'name', '')}", str(file), getattr(node, "lineno", 0)
    )
    for file in sorted(zoo.ROOT.glob("varpath/**/*.py"))
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module)
    and ">>> " in (text := ast.get_docstring(node) or "")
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
    docstring.globs |= {"nnx": nnx, "optax": optax}
    check(docstring)


def test_no_docstring_is_passed_over():
    sources = [file.read_text(encoding="utf-8") for file in zoo.ROOT.glob("varpath/**/*.py")]
    assert sum(len(d.examples) for d in DOCSTRINGS) == "".join(sources).count(">>> ")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # Its own use of JAX.
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(zoo.ROOT)))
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(zoo.ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_guides_run_on_four_devices():
    pages = "recipes or sets or units or scores or inside or measuring or logging or sharding"
    arguments = ["-m", "pytest", "-q", f"{__file__}::test_page", "-k", pages]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    zoo.python(*arguments, cwd=zoo.ROOT, **devices)  # It fails if a page does, or if none is run.
