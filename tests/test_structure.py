"""The shape of the source: its layers, its folders, and the names of its classes."""

import ast
import inspect
import tomllib
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from importlinter.cli import lint_imports

from emdsl.algebra.kernels import KERNELS
from emdsl.codegen.linking import runtime_names

ROOT = Path(__file__).parent.parent
FILES = sorted((ROOT / "emdsl").rglob("*.py"))
MOST_FILES = 22


def test_imports_keep_to_the_layers_and_make_no_circle():
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_no_two_classes_share_a_name():
    nodes = (node for path in FILES for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in FILES if path.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > MOST_FILES] == []


def test_every_package_is_shipped():
    """Setuptools cannot both find packages and map two folders into one, so they are listed."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in FILES}
    assert set(settings["packages"]) == found | set(settings["package-dir"])


@pytest.mark.parametrize("name", [name for name in KERNELS if name and not name.startswith("place_of_")])
def test_a_declared_kernel_takes_its_operands(name):
    parameters = inspect.signature(getattr(import_module(runtime_names()[name]), name)).parameters.values()
    own = [each for each in parameters if each.name not in ("infer", "name", "sequences")]
    assert len(own) >= len(KERNELS[name].operands) or any(each.kind is each.VAR_POSITIONAL for each in own)
