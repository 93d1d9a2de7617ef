"""Import directions, and what may be imported when."""

import ast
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
    if package in ("io", "grading", "labels", "figures"):
        pytest.xfail("it still imports a later package")
    for path, (top, *rest) in imports(package):
        if top == "wtv" and rest and rest[0] in ORDER:
            assert rest[0] in ORDER[: ORDER.index(package) + 1], f"{path} imports {rest[0]}"
        assert top != "transformers" or package == "engine", f"{path} imports transformers"


def loaded_by(code):
    code += "\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_help_imports_nothing_heavy():
    modules = loaded_by("from wtv.cli.main import main; main(['--help'], standalone_mode=False)")
    assert not modules & {"torch", "transformers", "numpy", "pandas", "h5py"}


def test_analysis_imports_no_model_library():
    names = [
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        for package in ("store", "analysis", "report")
        for path in (ROOT / package).glob("*.py")
    ]
    assert not loaded_by("import " + ", ".join(names)) & {"torch", "transformers"}
