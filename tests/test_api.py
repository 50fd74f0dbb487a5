"""docs/api.md lists every public name. `python -m tests.test_api` refreshes its signatures."""

import doctest
import functools
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nearkin as nk

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
ENTRY = re.compile(r"^- `([\w.]+)(\(.*\))?`(?=\\\n  \S)", re.MULTILINE)
IMPORT_PATH = re.compile(r"\bnearkin\.((?:[a-z_]+\.)+\w+)|from nearkin\.([\w.]+) import (\w+)")


class Verbatim(str):
    __repr__ = str.__str__


def resolve_name(name):
    root, *attributes = name.split(".")
    if root in dir(nk) and not inspect.ismodule(value := getattr(nk, root)):
        return getattr(value, attributes[0]) if attributes else value
    return pkgutil.resolve_name(f"nearkin.{name}")


def simplify_parameter(parameter):
    default = parameter.default
    if isinstance(default, tuple) and len(default) > 6:
        default = Verbatim(f"({default[0]!r}, ..., {default[-1]!r})")
    elif callable(default) and default is not parameter.empty:
        default = Verbatim(default.__name__)
    return parameter.replace(annotation=parameter.empty, default=default)


def format_signature(name):
    value = resolve_name(name)
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    simplified = [simplify_parameter(item) for item in parameters if item.name != "self"]
    return str(inspect.Signature(simplified))


def refresh_signatures(page):
    return ENTRY.sub(lambda entry: f"- `{entry[1]}{format_signature(entry[1])}`", page)


def iterate_public_names():
    for name in [*nk.__all__, "distributed"]:
        value = getattr(nk, name)
        if inspect.ismodule(value):
            yield from (f"{name}.{member}" for member in value.__all__)
        else:
            yield name


def read_listed_names():
    return [name for name, _ in ENTRY.findall(PAGE.read_text("utf-8"))]


def test_reference_lists_public_names():
    assert set(iterate_public_names()) - set(read_listed_names()) == set()


def test_reference_lists_import_paths_of_other_pages():
    text = "\n".join(page.read_text("utf-8") for page in PAGE.parent.glob("*.md"))
    paths = {path or f"{module}.{name}" for path, module, name in IMPORT_PATH.findall(text)}
    assert paths - set(read_listed_names()) == set()


def test_reference_has_current_signatures():
    page = PAGE.read_text("utf-8")
    assert page.splitlines() == refresh_signatures(page).splitlines()


@functools.cache  # classes share inherited methods
def count_failed_examples(docstring, module_name):
    scope = dict(vars(sys.modules[module_name]))
    examples = doctest.DocTestParser().get_doctest(docstring, scope, module_name, None, 0)
    return doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed


@pytest.mark.parametrize("name", list(iterate_public_names()))
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = resolve_name(name)
    members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
    for member in [value, *(method for method_name, method in members if method_name[0] != "_")]:
        if str(getattr(member, "__module__", None)).startswith("nearkin"):
            docstring = inspect.getdoc(member)
            assert docstring or name == "metrics.Lanes", f"{member} has no docstring"
            assert count_failed_examples(docstring or "", value.__module__) == 0


def test_completion_lists_omit_internals():
    model = nk.KNeighborsClassifier(1).fit([[0.0], [1.0]], [0, 1])
    neighbors = model.index_.search([[0.0]], k=1)
    public_names = {name for name in dir(neighbors) if not name.startswith("_")}
    assert public_names == {"counts", "distances", "head", "ids", "merge", "offsets", "table"}
    assert {"predict", "classes_"} <= set(dir(model))
    for value in (model, model.index_, model.index_.metric):
        assert not {"from_state", "get_state", "packed_parameters"} & set(dir(value))


def test_listed_names_need_no_extra():
    code = """if True:
        import inspect, sys
        sys.modules.update(dask=None, distributed=None)
        import nearkin
        from nearkin import *
        inspect.getmembers(nearkin)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    PAGE.write_text(refresh_signatures(PAGE.read_text("utf-8")), "utf-8")
