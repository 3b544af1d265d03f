"""Python functions as graphs of array operations, and their text.

An operation that is used once is written where it is used. One that a later function needs is returned by its own
function in a `Values`, and read from there.
"""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from emdsl.algebra.expr import Expr, Index

LINE = 120
LONGEST_INLINE = 64
SUM, PRODUCT, POWER, ATOM = range(4)  # how tightly an operation's text binds
TOKEN = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[][(){},]| [-+] """  # strings, brackets, commas and signs
ARGUMENTS = (*"pdgcs", "post", "step", "infer", "origin", "loglik", "value", *[f"value_{n}" for n in range(2, 6)])


def identifier(text: str) -> str:
    letters = unicodedata.normalize("NFKC", text)
    stem = re.sub("_+", "_", "".join(c if f"a{c}".isidentifier() else "_" for c in letters)).strip("_")
    return stem if stem.isidentifier() else f"v{stem}"


class Identifiers:
    """Turns any texts into distinct Python names."""

    def __init__(self) -> None:
        self.taken = set(keyword.kwlist)

    def new(self, text: str) -> str:
        stem = identifier(text)
        name = next(n for n in (stem, *(f"{stem}_{k}" for k in range(2, len(self.taken) + 3))) if n not in self.taken)
        self.taken.add(name)
        return name


def comment(text: str) -> str:
    return ("# " + "".join(c if c.isprintable() else " " for c in text)).rstrip()


def literal(value: object) -> str:
    """A value's Python text, safe inside an operation's template."""
    text = repr(value)
    if isinstance(value, str) and '"' not in value and "'" not in value:
        text = f'"{text[1:-1]}"'
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(eq=False)
class Op:
    scope: Scope
    template: str  # with {0}, {1}, ... for the operands; or of a call, for the function alone
    operands: list[Op] = field(default_factory=list)
    keywords: list[str | None] | None = None  # of a call: how each of its last operands is passed
    hint: str = ""  # the name that it should have
    meaning: Hashable = None  # what that name stands for, where `expr` does not say
    expr: Expr | None = None  # what it computes
    at: tuple[Index, ...] | None = None  # its subscripts, where they are not just the free indices of `expr`
    formula: Sequence[str] = ()  # printed above it, in place of `expr`
    gloss: str = ""  # or what it is, in words
    stands_for: list[Hashable] = field(default_factory=list)  # the arrays that later formulas show by its name
    read_later: bool = False  # by the M-step, when the parameters have moved on
    binds: int = ATOM
    needs: int = SUM  # operands that bind less tightly than this are bracketed
    named: bool = False  # gets a variable even if it is used once
    cheap: bool = False  # a name or a view: never worth a variable
    fresh: bool = True  # a new array, which its only user may overwrite
    consumes: bool = False  # overwrites its first operand
    note: str = ""
    results: list[Op] = field(default_factory=list)  # of an operation that returns a tuple
    statement: bool = False  # run for its effect
    heading: Sequence[str] = ()
    body: Scope | None = None  # of a nested function, whose result is the last operand

    def pass_also(self, operand: Op, keyword: str | None = None) -> None:
        assert self.keywords is not None
        self.operands.append(operand)
        self.keywords.append(keyword)

    def spelled(self) -> str:
        """With {0}, {1}, ... for all the operands."""
        if self.keywords is None:
            return self.template
        first = len(self.operands) - len(self.keywords)
        arguments = [f"{keyword + '=' if keyword else ''}{{{n}}}" for n, keyword in enumerate(self.keywords, first)]
        return f"{self.template}({', '.join(arguments)})"


@dataclass(eq=False)
class Scope:
    """A function. `handle` is the argument by which later functions reach what it returns."""

    name: str
    signature: str
    doc: str = ""
    handle: str | None = None
    outer: Scope | None = None
    ops: list[Op] = field(default_factory=list)
    returns: Op | None = None
    exports: dict[Op, str | None] = field(default_factory=dict)  # with the name that each must have, if any

    def add(self, template: str, *operands: Op, **traits: object) -> Op:
        op = Op(self, template, list(operands), **traits)  # type: ignore[arg-type]
        self.ops.append(op)
        return op

    def call(self, function: str, *arguments: Op, **traits: object) -> Op:
        """A call to which `pass_also` can add arguments."""
        return self.add(function, *arguments, keywords=[None] * len(arguments), **traits)

    def constant(self, value: object) -> Op:
        return self.add(literal(value), cheap=True)

    @property
    def top(self) -> Scope:
        return self.outer.top if self.outer else self


class Namer(Protocol):
    def variable(self, op: Op, in_use: Collection[str]) -> tuple[str, Sequence[str]]:
        """A name for the operation's result, and the comment that goes above it."""


class Printer:
    def __init__(self, scopes: Sequence[Scope], namer: Namer, reserved: Iterable[str] = ()) -> None:
        self.namer = namer
        self.uses: Counter[Op] = Counter()
        self.distant: set[Op] = set()  # used from another function
        self.variables: dict[Op, str] = {}
        self.texts: dict[Op, str] = {}
        pending = [op for scope in scopes for op in (*scope.exports, *scope.ops) if op.statement or op in scope.exports]
        pending = list(dict.fromkeys(pending + [scope.returns for scope in scopes if scope.returns]))
        self.uses.update(pending)
        while pending:
            user = pending.pop()
            for op in user.operands:
                if not self.uses[op]:
                    pending.append(op)
                self.uses[op] += 1
                if op.scope is not (user.body or user.scope) and not (
                    op.cheap and not op.operands and op.scope.top is user.scope.top
                ):
                    self.distant.add(op)
                    if op.scope.top is not user.scope.top:
                        op.scope.exports.setdefault(op, None)
        self.functions = [self._function(scope, set(reserved), "") for scope in scopes]

    def _is_spare(self, op: Op) -> bool:
        alone = self.uses[op] == 1 and op not in self.distant
        return alone and (op.fresh or (op.cheap and bool(op.operands) and self._is_spare(op.operands[0])))

    def _read(self, op: Op, user: Op, place: int) -> str:
        if op.scope.top is not user.scope.top:
            text = f"{op.scope.handle}.{self.variables[op]}"
        elif op in self.variables:
            text = self.variables[op]
        else:
            loosest = user.needs + (user.binds in (SUM, PRODUCT) and place > 0 and op.binds == user.binds)
            text = self.texts.get(op) or op.template.format()  # a constant may have been made after its user
            text = text if op.binds >= loosest else f"({text})"
        return f"np.array({text})" if user.consumes and place == 0 and not self._is_spare(op) else text

    def _function(self, scope: Scope, names: set[str], indent: str, result: Op | None = None) -> str:
        inner = indent + "    "
        lines = [f"{indent}def {scope.name}({scope.signature}):"] + [f'{inner}"""{scope.doc}"""'] * bool(scope.doc)
        pending_heading: list[str] = []
        for op in scope.ops:
            pending_heading += op.heading
            if not self.uses[op] or op in self.variables:
                continue
            written = self._lines(op, names, inner)
            if written and pending_heading:
                lines += [""] * (len(lines) > 2) + [inner + comment(line) for line in pending_heading if line]
                pending_heading = []
            lines += written
        if result:
            lines.append(f"{inner}return {self._read(result.operands[0], result, 0)}")
        elif scope.returns:
            lines += _wrapped(inner, f"return {self.variables.get(scope.returns) or self.texts[scope.returns]}")
        elif scope.handle:
            pairs = [f"{self.variables[op]}={self.variables[op]}" for op in scope.ops if op in scope.exports]
            lines += _wrapped(inner, f"return Values({', '.join(pairs)})")
        return "\n".join(lines)

    def _lines(self, op: Op, names: set[str], indent: str) -> list[str]:
        if op.body:
            above = self._name(op, names, indent)
            op.body.name = self.variables[op]
            return ["", *above, self._function(op.body, set(names), indent, Op(op.body, "", op.operands)), ""]
        text = self.texts[op] = op.spelled().format(*[self._read(each, op, n) for n, each in enumerate(op.operands)])
        if op.statement:
            return [indent + comment(line) for line in op.formula] + _wrapped(indent, text)
        if op.results:
            above = [line for result in op.results if self.uses[result] for line in self._name(result, names, indent)]
            targets = ", ".join(self.variables.setdefault(result, "_") for result in op.results)
            if len(targets) > LONGEST_INLINE:
                *first, last = _wrapped(indent, f"({targets})")
                return above + ([*first, f"{last} = {text}"] if first else _wrapped(indent, f"({targets}) = {text}"))
            shapes = [result.note or "[]" for result in op.results if self.uses[result]]
            notes = (
                ", ".join(shapes) if len(set(shapes)) > 1 else f"each {shapes[0]}" if shapes[1:] else "".join(shapes)
            )
            targets = targets if len(op.results) > 1 else f"({targets},)"
            return above + _wrapped(indent, f"{targets} = {text}", notes * (set(shapes) != {"[]"}))
        shared = (self.uses[op] > 1 or len(text) > LONGEST_INLINE) and not op.cheap
        if op is op.scope.returns or not (op.named or shared or op in self.distant or op in op.scope.exports):
            return []
        return self._name(op, names, indent) + _wrapped(indent, f"{self.variables[op]} = {text}", op.note)

    def _name(self, op: Op, names: set[str], indent: str) -> list[str]:
        """Give the operation a variable. Returns the comment that goes above it."""
        self.variables[op], lines = self.namer.variable(op, names)
        names.add(self.variables[op])
        return [indent + comment(line) for line in lines]


def _wrapped(indent: str, text: str, note: str = "") -> list[str]:
    """A statement, broken between its terms or inside its last bracket if it is too long for a line."""
    tail = f"  {comment(note)}" if note else ""
    if len(indent + text) <= LINE:
        return [indent + text + tail] if len(indent + text + tail) <= LINE else [indent + tail.strip(), indent + text]
    deeper = indent + "    "
    opening, commas, signs = _structure(text)
    target, equals, value = text.partition(" = ")
    if signs and equals and signs[0] > len(target):
        cuts = [len(target + equals), *signs, len(text)]
        terms = [line for start, end in zip(cuts, cuts[1:]) for line in _wrapped(deeper, text[start:end].strip())]
        return [
            f"{indent}{target} = (",
            *([deeper + value] if len(deeper + value) <= LINE else terms),
            f"{indent}){tail}",
        ]
    if text[-1] not in ")]}":
        return [indent + text]
    cuts = [opening, *commas, len(text) - 1]
    items = [text[start + 1 : end].strip() for start, end in zip(cuts, cuts[1:])]
    whole = deeper + text[opening + 1 : -1]
    if len(whole) <= LINE or not commas:
        inside = _wrapped(deeper, whole.strip())
    else:
        inside = [line for item in items if item for line in _item(deeper, item)]
    return [indent + text[: opening + 1], *inside, indent + text[-1] + tail]


def _item(indent: str, text: str) -> list[str]:
    lines = _wrapped(indent, text)
    return [*lines[:-1], lines[-1] + ","]


def _structure(text: str) -> tuple[int, list[int], list[int]]:
    """Where the last bracket opens, the commas directly inside it, and the signs between terms outside all brackets."""
    stack: list[tuple[int, list[int]]] = []
    last: tuple[int, list[int]] = (0, [])
    signs = []
    for token in re.finditer(TOKEN, text):
        if token[0] in "([{":
            stack.append((token.start(), []))
        elif token[0] in ")]}":
            last = stack.pop()
        elif token[0] == "," and stack:
            stack[-1][1].append(token.start())
        elif token[0] in (" + ", " - ") and not stack:
            signs.append(token.start())
    return *last, signs


def wrapped(text: str, indent: str = "") -> str:
    return "\n".join(_wrapped(indent, text))
