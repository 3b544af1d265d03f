"""Paste the parts of `runtime/` that a model uses into its fitter, so that the fitter needs no emdsl."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

RUNTIME = Path(__file__).resolve().parent.parent / "runtime"
PACKAGE = "emdsl.runtime."
WIDE_GAP = "\n\n\n"
RULE = "# " + "-" * 118

# With postponed annotations, `dataclass` looks its module up in `sys.modules`, and fails where it is not listed.
LIST_MODULE = """\
_unlisted = __name__ not in sys.modules  # so under exec or a bare loader; dataclasses look their module up by name
if _unlisted:
    sys.modules[__name__] = sys.modules["builtins"]"""
UNLIST_MODULE = """\
if _unlisted:
    del sys.modules[__name__]"""

# Parsing all of the runtime would take longer than deriving a model. It is formatted, so two empty lines set each
# function and class apart, and those are only scanned for names. A test compares the result with Python's parser.
BETWEEN_BLOCKS = re.compile(r"\n\n\n(?=\S)")
BLOCK_NAME = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)
STRING = r'''"""(?:[^"\\]++|\\.|"(?!""))*+"""|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+\''''
WORDS = re.compile(rf"#[^\n]*|\.\w+|\w++=(?!=)|r?f({STRING})|{STRING}|(\w+)", re.DOTALL)
FIELDS = re.compile(r"\{((?:[^{}]++|\{[^{}]*+\})*+)\}")


@dataclass(frozen=True)
class Import:
    """`import item`, or `from module import item`, where the item may end in `as name`."""

    name: str
    module: str
    item: str


@dataclass(frozen=True, eq=False)
class Definition:
    """A top-level statement, with the comments above it."""

    names: tuple[str, ...]  # those that it binds or changes
    needs: set[str]
    text: str
    gap: str  # the line ends between it and the statement before


@dataclass(frozen=True)
class Module:
    name: str
    about: str
    needs: tuple[str, ...]
    imports: tuple[Import, ...]
    definitions: tuple[Definition, ...]


def bundle(header: str, body: str, footer: str) -> str:
    """A whole module: the docstring `header`, imports, `body`, what it and `footer` reach of the runtime, `footer`."""
    used, reached = _reach(names_read(f"{body}\n{footer}"))
    imports = {Import("np", "", "numpy as np"), Import("sys", "", "sys")}
    imports.update(each for module in runtime_modules() for each in module.imports if each.name in used)
    sections = [_section(module, reached) for module in runtime_modules()]
    parts = [
        f"{header.strip()}\n\nfrom __future__ import annotations\n\n{_import_lines(imports)}",
        body.strip(),
        f"{_heading('The runtime: what every model shares.')}\n\n{LIST_MODULE}",
        *filter(None, sections),
        UNLIST_MODULE,
        f"{_heading('The model, as the runtime sees it.')}\n\n{footer.strip()}",
    ]
    return "\n\n\n".join(parts) + "\n"


@cache
def runtime_names() -> frozenset[str]:
    """Every name that the runtime defines or imports at its top level."""
    imported = {each.name for module in runtime_modules() for each in module.imports}
    return frozenset({*_definitions_by_name(), *imported, "np", "sys", "annotations", "_unlisted", "FITTER"})


@cache
def runtime_modules() -> tuple[Module, ...]:
    """The runtime's modules, each after those that it imports."""
    modules = {path.stem: _read_module(path) for path in sorted(RUNTIME.glob("[!_]*.py"))}
    order = TopologicalSorter({name: module.needs for name, module in modules.items()}).static_order()
    return tuple(modules[name] for name in order if name in modules)


def _read_module(path: Path) -> Module:
    about, needs, definitions = "", [], []
    imports: list[Import] = []
    for text in BETWEEN_BLOCKS.split(path.read_text(encoding="utf-8").rstrip()):
        if block := BLOCK_NAME.search(text):
            definitions.append(Definition((block[1],), names_read(text), text, WIDE_GAP))
            continue
        tree, lines, end = ast.parse(text, path), text.split("\n"), None
        docstring = ast.get_docstring(tree)
        about = about or docstring or ""
        for node in tree.body[bool(docstring) :]:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(PACKAGE):
                needs.append(str(node.module).removeprefix(PACKAGE))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                imports.extend(_imports_of(node))
            else:
                definitions.append(_read_statement(node, lines, end))
                end = node.end_lineno
    return Module(path.stem, about, tuple(needs), tuple(imports), tuple(definitions))


def _read_statement(node: ast.stmt, lines: list[str], end_of_previous: int | None) -> Definition:
    first = node.lineno - 1
    while first and lines[first - 1].startswith("#"):
        first -= 1
    text = "\n".join(lines[first : node.end_lineno])
    gap = WIDE_GAP if end_of_previous is None else "\n" if first == end_of_previous else "\n\n"
    return Definition(_names_bound(node), names_read(text), text, gap)


def _imports_of(node: ast.Import | ast.ImportFrom) -> Iterator[Import]:
    module = getattr(node, "module", "")
    if module != "__future__":
        for alias in node.names:
            yield Import(alias.asname or alias.name.partition(".")[0], module, ast.unparse(alias))


def _names_bound(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Assign):
        return tuple(name for target in node.targets for name in _names_bound(target))
    if isinstance(node, ast.AnnAssign | ast.AugAssign):
        return _names_bound(node.target)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _names_bound(node.value)
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Import | ast.ImportFrom):
        return tuple(each.name for each in _imports_of(node))
    inner = [
        each for each in ast.iter_child_nodes(node) if isinstance(node, ast.Tuple) or not isinstance(each, ast.expr)
    ]
    return tuple(dict.fromkeys(name for each in inner for name in _names_bound(each)))


def names_read(code: str) -> set[str]:
    """The words of some code, but for comments, text, attributes and the names of keyword arguments."""
    names = set()
    for formatted, name in set(WORDS.findall(code)):
        names.add(name)
        for field in FIELDS.findall(formatted) if formatted else ():
            names |= names_read(field)
    return names


@cache
def _definitions_by_name() -> dict[str, list[Definition]]:
    found: dict[str, list[Definition]] = {}
    for module in runtime_modules():
        for definition in module.definitions:
            for name in definition.names:
                found.setdefault(name, []).append(definition)
    return found


def _reach(roots: set[str]) -> tuple[set[str], set[Definition]]:
    """The names that `roots` lead to, and the definitions of those that are the runtime's."""
    used, reached, waiting = set(roots), set(), list(roots)
    while waiting:
        for definition in _definitions_by_name().get(waiting.pop(), ()):
            reached.add(definition)
            new = definition.needs - used
            used |= new
            waiting += new
    return used, reached


def _section(module: Module, reached: set[Definition]) -> str:
    text, gap = "", WIDE_GAP
    for definition in module.definitions:
        gap = max(gap, definition.gap)
        if definition in reached:
            text, gap = text + gap + definition.text, ""
    return text and _heading(module.about or module.name) + text


def _heading(text: str) -> str:
    return "\n".join([RULE, *(f"# {line}".rstrip() for line in text.splitlines()), RULE])


def _import_lines(imports: Iterable[Import]) -> str:
    """The standard library's, then the others; in each group, plain imports first."""
    items: dict[tuple[bool, bool, str], set[str]] = {}
    for each in imports:
        origin = each.module or each.item
        foreign = origin.split()[0].partition(".")[0] not in sys.stdlib_module_names
        items.setdefault((foreign, bool(each.module), origin), set()).add(each.item)
    groups: dict[bool, list[str]] = {}
    for (foreign, selective, origin), names in sorted(items.items()):
        line = f"from {origin} import {', '.join(sorted(names))}" if selective else f"import {origin}"
        groups.setdefault(foreign, []).append(line)
    return "\n\n".join("\n".join(lines) for lines in groups.values())
