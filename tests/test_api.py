"""The package's surface: its names, signatures, docstrings and types."""

import abc
import ast
import inspect
import pickle
import pydoc
import re
import tomllib
import typing

import pytest
import zoo

import varpath as vp

SOURCES = {
    file.relative_to(zoo.ROOT).as_posix(): file.read_text(encoding="utf-8")
    for file in sorted(zoo.ROOT.glob("varpath/**/*.py"))
}


def public():
    """Yield every public name, with methods and properties, and what it names."""
    for prefix, module in (("", vp), ("var_util.", vp.var_util)):
        for name in module.__all__:
            thing = getattr(module, name)
            yield prefix + name, thing
            if inspect.isclass(thing):
                members = {*vars(thing)} - {*getattr(thing, "__dataclass_fields__", ())}
                for member in sorted(m for m in members if m[0] != "_" or m == "__call__"):
                    yield f"{name}.{member}", getattr(thing, member)


def signature(thing):
    if thing in (vp.Diff, vp.Restructure) or not (
        inspect.isfunction(thing)
        or thing in (vp.Axis, vp.Conversion, vp.FlatView, vp.Rule, vp.Selector)
    ):
        return ""  # Users receive those two classes, and never construct them.
    parameters = inspect.signature(thing).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def imports(source):
    """Yield the full name of everything that a module imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_signatures_match_the_snapshot():
    # Released programs rely on each line. One may be added, or gain an optional argument.
    snapshot = (zoo.ROOT / "tests/signatures.txt").read_text().splitlines()
    assert [name + signature(thing) for name, thing in public()] == snapshot


def test_nothing_else_is_exported():
    for module in (vp, vp.var_util):
        assert {name for name in vars(module) if name[0] != "_"} <= set(module.__all__)


def test_every_public_name_is_documented():
    reference = (zoo.ROOT / "docs/api.md").read_text()
    for name, thing in public():
        if name in vp.__all__:
            assert re.search(rf"^::: varpath\.{name}$|`varpath\.{name}`", reference, re.M), name
        if name not in ("__version__", "SelectorLike"):
            assert thing.__doc__, name
        if inspect.isfunction(thing) and not name.endswith("__call__"):
            assert ">>> " in thing.__doc__, name


def test_help_and_the_manual_list_the_same_first_functions():
    page = (zoo.ROOT / "docs/index.md").read_text(encoding="utf-8").replace("`", "")
    in_manual = re.findall(r"^\| \[(\w+)\].*? \| (.*) \|$", page, re.M)
    assert in_manual == re.findall(r"^ *([A-Z]\w+)   +(.*)$", vp.__doc__, re.M) != []
    assert {name for _, names in in_manual for name in names.split(", ")} <= set(vp.__all__)


def test_help_describes_the_ready_made_selectors():
    for selector in (vp.floating, vp.weights):
        assert selector.__doc__ != vp.Selector.__doc__
        assert selector.__doc__.splitlines()[0] in pydoc.render_doc(selector)


def test_the_manual_names_every_folder():
    page = (zoo.ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = {folder.name for folder in zoo.ROOT.glob("varpath/_[a-z]*/")}
    assert set(re.findall(r"^\| `(_\w+)` \|", page, re.M)) == folders


@pytest.mark.parametrize("module", SOURCES)
def test_only_public_apis_of_other_packages_are_used(module):
    assert not [name for name in imports(SOURCES[module]) if re.match(r"(?!varpath)\w.*\._", name)]
    assert "._src" not in SOURCES[module]
    assert module.endswith("/nodes.py") or not re.search(
        r"\.(tree_)?flatten_with_path\(", SOURCES[module]
    )


def test_type_checkers_see_the_input_type_come_back(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "from typing import Any, assert_type\n"
        "import varpath as vp\n"
        "class State: ...\n"
        "assert_type(vp.tree_map(abs, State(), where='head'), State)\n"
        "assert_type(vp.reset(State(), vp.Selector('a') & ~vp.exact('/b'), {}), State)\n"
        "assert_type(vp.from_json('{}', State()), State)\n"
        "assert_type(vp.read_json('a.json', template=State()), State)\n"
        "assert_type(vp.read_jsonl('a.jsonl', State()), list[State])\n"
        "assert_type(vp.from_json('{}'), Any)\n"
        "assert_type(vp.FlatView(State()).slices, dict[str, slice])\n"
        "assert_type(vp.take(State(), [0, 2], {'w': 0}), State)\n"
        "assert_type(vp.along(range(4), {'w': 0}), vp.Selector)\n"
        "vp.select(State(), 3)  # type: ignore[arg-type]\n"
    )
    assert zoo.python("-m", "mypy", program, cwd=zoo.ROOT).startswith("Success")


def test_every_floor_is_pinned_for_the_tests():
    project = tomllib.loads((zoo.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = (zoo.ROOT / "tests/floors.txt").read_text().splitlines()
    assert {floor.replace(">=", "==") for floor in project["dependencies"]} <= set(pins)


def test_the_runtime_dependencies_are_enough():
    assert zoo.python("-W", "error", zoo.ROOT / "tests/processes/bare_install.py") == "ok\n"


def test_signatures_show_short_type_names():
    for name, thing in public():
        if inspect.isfunction(thing):
            assert "Callable[[str," not in str(inspect.signature(thing)), name
            typing.get_type_hints(thing)
    assert "where: 'SelectorLike' = None" in str(inspect.signature(vp.l2_norm))


@pytest.mark.parametrize("name", vp.__all__)
def test_the_source_can_be_shown(name):
    thing = getattr(vp, name)
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        assert re.search(rf"^(def|class) {name}\b", inspect.getsource(thing), re.M)


class OwnConversion(vp.Conversion, abc.ABC):
    pass


def test_classes_and_their_subclasses_can_be_pickled():
    for cls in (vp.FlatView, OwnConversion):
        assert pickle.loads(pickle.dumps(cls)) is cls
