"""Import directions, and what may be imported when."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import wtv

ROOT = Path(wtv.__file__).parent
# A package imports only those before it.
ORDER = [
    *("io", "problems", "kernels", "geometry", "engine", "remote", "grading", "answers", "store"),
    *("labels", "figures", "analysis", "report", "jobs", "cli"),
]


def imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path}: relative import"
                yield from ((path, [*node.module.split("."), a.name]) for a in node.names)


def test_every_package_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_import_directions(package):
    for path, (top, *rest) in imports(package):
        if top == "wtv" and rest and rest[0] in ORDER:
            assert rest[0] in ORDER[: ORDER.index(package) + 1], f"{path} imports {rest[0]}"
        assert top != "transformers" or package == "engine", f"{path} imports transformers"


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)


def test_no_import_cycle():
    """Imports inside functions, and those for annotations alone, count too."""
    modules = {module_name(path) for path in ROOT.rglob("*.py")}
    graph = {}
    for package in ORDER:
        for path, parts in imports(package):
            named = {".".join(parts), ".".join(parts[:-1])}
            graph.setdefault(module_name(path), set()).update(named & modules)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_only_public_functions_have_over_ten_parameters():
    crowded = []
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.FunctionDef):
                continue
            if "triton.jit" in map(ast.unparse, node.decorator_list):
                continue  # a GPU kernel takes flat pointers and constants
            is_public = wtv.HOMES.get(node.name) == module_name(path)
            names = {arg.arg for arg in (*node.args.args, *node.args.kwonlyargs)} - {"self", "cls"}
            if len(names) > 10 and not is_public:
                crowded.append(f"{module_name(path)}.{node.name}")
    assert not crowded


def test_every_module_logs_through_the_one_logger():
    """Only `wtv.messages.log` turns flags into keywords for a Python caller."""
    sources = {module_name(path): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}
    assert not [name for name, source in sources.items() if "getLogger(__name__)" in source]


def loaded_by(code):
    code += "\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("words", [["--help"], ["lens", "--help"]])
def test_help_imports_nothing_heavy(words):
    modules = loaded_by(f"from wtv.cli.main import main; main({words}, standalone_mode=False)")
    assert not modules & {"torch", "transformers", "numpy", "pandas", "h5py"}


def test_analysis_imports_no_model_library():
    names = [
        module_name(path)
        for package in ("store", "analysis", "report")
        for path in (ROOT / package).rglob("*.py")
    ]
    assert not loaded_by("import " + ", ".join(names)) & {"torch", "transformers"}
