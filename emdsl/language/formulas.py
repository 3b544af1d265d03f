"""`input x[N, P] = design(formula)`: R's formulas, multiplied out into terms as R's `terms` does."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product

from emdsl.language.errors import ModelError, did_you_mean
from emdsl.language.model import Variable
from emdsl.language.parser import Syntax
from emdsl.language.scope import Namespace
from emdsl.runtime.base.formulas import FORMULA_FUNCTIONS, Formula, FormulaTree

MOST_TERMS = 5000
MOST_DEGREES = 100
_BASES = {"factor": 'factor(site) or factor(site, "north")', "poly": "poly(t, 2)", "spline": "spline(t, 5)"}
_FROM_R = {"ns": "spline", "C": "factor", "pmin": "min", "pmax": "max"}
_JOINED = {"any_of": "or", "all_of": "and"}
_BINDING = ("choice", "any_of", "all_of", "negation", "comparison", "terms", "factors", "signed", "power")

_Terms = list[frozenset[str]]  # each is a set of predictors, by label; the empty set is the intercept


def design(scope: Namespace, syntax: Syntax) -> None:
    head, word, formula = syntax.parts
    name, *axes = head.parts
    if word.text != "design":
        hint = "The forms are:  input x[N] : real   or   input x[N, P] = design(age + sex)"
        raise ModelError(word.span, f"expected 'design', but found '{word.text}'", hint)
    dims = tuple(scope.dimension(axis) for axis in axes)
    if len(set(dims)) != 2 or len(dims) != 2:
        raise ModelError(
            head.span, "a design has two dimensions: its rows and its columns", f"Write {name.text}[N, P]."
        )
    if scope.labels(dims[1]) is not None:
        hint = f"Declare it with no size:  dim {dims[1]}"
        raise ModelError(axes[1].span, f"the formula gives the labels of '{dims[1]}'", hint)
    scope.variables[name.text] = Variable(
        scope.declare(name), "input", dims, name.span, formula=_Expansion().formula(formula)
    )


class _Expansion:
    def __init__(self) -> None:
        self._predictors: dict[str, FormulaTree] = {}  # by label, in order of appearance
        self._intercept = True

    def formula(self, syntax: Syntax) -> Formula:
        terms = sorted(self._terms(syntax, top=True), key=len)
        if not terms:
            raise ModelError(syntax.span, "this formula reads no column", "For an intercept alone, use a parameter.")
        listed = [tuple(each for each in self._predictors.items() if each[0] in term) for term in terms]
        return ((),) * self._intercept + tuple(listed)

    def _terms(self, syntax: Syntax, top: bool = False) -> _Terms:
        if syntax.kind == "formula":
            return self._sum(syntax, top)
        if syntax.kind == "number":
            raise ModelError(syntax.span, "a number is no term", "Arithmetic goes inside I(...), as in I(2 * dose).")
        if syntax.kind not in ("crossing", "interaction", "order"):
            label, tree = _predictor(syntax)
            if self._predictors.setdefault(label, tree) != tree:
                raise ModelError(syntax.span, f"'{label}' is in this formula in two different ways")
            return [frozenset([label])]
        terms = self._terms(syntax.parts[0])
        if syntax.kind == "order":
            if len(terms) == 1:
                raise ModelError(syntax.span, "here '^' crosses a sum with itself", "For a square, write I(x^2).")
            crossed = terms
            for _ in range(min(_degree(syntax.parts[1]), len(terms)) - 1):
                crossed = _interactions(terms, crossed, syntax)
            return crossed
        for before, part in zip(syntax.parts, syntax.parts[1:]):
            if part.kind == "crosser":
                continue
            right = self._terms(part)
            if syntax.kind == "interaction":
                terms = _interactions(terms, right, syntax)
            elif before.text == "*":
                terms = _distinct([*terms, *right, *_interactions(terms, right, syntax)], syntax)
            else:
                terms = _distinct([*terms, *_interactions([frozenset().union(*terms)], right, syntax)], syntax)
        return terms

    def _sum(self, syntax: Syntax, top: bool) -> _Terms:
        terms: _Terms = []
        adding = True
        for part in syntax.parts:
            if part.kind == "sign":
                adding = part.text == "+"
            elif top and part.kind == "number" and part.text in ("0", "1"):
                self._intercept = adding == (part.text == "1")
            elif adding:
                terms = _distinct([*terms, *self._terms(part, top)], part)
            else:
                unwanted = self._terms(part)
                terms = [term for term in terms if term not in unwanted]
        return terms


def _distinct(terms: Iterable[frozenset[str]], syntax: Syntax) -> _Terms:
    found: dict[frozenset[str], None] = {}
    for term in terms:
        found[term] = None
        if len(found) > MOST_TERMS:
            raise ModelError(syntax.span, f"this has more terms than the limit of {MOST_TERMS:,}")
    return list(found)


def _interactions(left: _Terms, right: _Terms, syntax: Syntax) -> _Terms:
    return _distinct((one | other for one, other in product(left, right)), syntax)


def _degree(syntax: Syntax) -> int:
    if syntax.kind != "number" or not syntax.text.isdigit() or not 1 <= float(syntax.text) <= MOST_DEGREES:
        raise ModelError(syntax.span, f"this must be a whole number from 1 to {MOST_DEGREES}")
    return int(syntax.text)


def _predictor(syntax: Syntax) -> tuple[str, FormulaTree]:
    """Its label, and how it is made."""
    if syntax.kind != "call":
        return syntax.text.strip("`"), ("column", syntax.text.strip("`"))
    name, *arguments = syntax.parts
    if name.text not in _BASES:
        label, tree = _spelling(syntax), _tree(syntax)
    elif not 1 + (name.text != "factor") <= len(arguments) <= 2:
        raise ModelError(syntax.span, f"the form is {_BASES[name.text]}")
    elif name.text == "factor":
        label, tree = _spelling(arguments[0]), ("factor", _tree(arguments[0]), *map(_level, arguments[1:]))
    else:
        label, tree = _spelling(syntax), (name.text, _tree(arguments[0]), _degree(arguments[1]))
    if not _reads_a_column(tree):
        raise ModelError(syntax.span, "this reads no column")
    return label, tree


def _reads_a_column(tree: FormulaTree) -> bool:
    return tree[0] == "column" or any(isinstance(part, tuple) and _reads_a_column(part) for part in tree)


def _level(syntax: Syntax) -> str:
    if not (syntax.kind in ("string", "number") or syntax.kind == "signed" and syntax.parts[1].kind == "number"):
        raise ModelError(syntax.span, "a reference level is a string or a number", 'As in factor(site, "north").')
    return syntax.text[1:-1] if syntax.kind == "string" else _spelling(syntax)


def _tree(syntax: Syntax) -> FormulaTree:
    kind, parts = syntax.kind, syntax.parts
    if kind == "number" or (kind, syntax.text) == ("name", "pi"):
        return "number", float(syntax.text) if kind == "number" else math.pi
    if kind in ("name", "quoted"):
        return "column", syntax.text.strip("`")
    if kind == "call":
        return _call(syntax)
    if kind == "signed":
        return ("neg", _tree(parts[1])) if parts[0].text == "-" else _tree(parts[1])
    if kind == "comparison":
        return _folded(["and"] * len(parts), [_compared(*parts[at : at + 3]) for at in range(0, len(parts) - 1, 2)])
    if kind in ("terms", "factors") and all(part.text != "@" for part in parts[1::2]):
        return _folded([part.text for part in parts[1::2]], [_tree(part) for part in parts[::2]])
    if kind in _JOINED:
        return _folded([_JOINED[kind]] * len(parts), [_tree(part) for part in parts])
    if kind in ("power", "negation", "choice"):
        return ({"power": "^", "negation": "not", "choice": "if"}[kind], *map(_tree, parts))
    raise ModelError(syntax.span, "this cannot stand in a formula", "It takes columns, numbers and functions of them.")


def _folded(operators: Sequence[str], operands: Sequence[FormulaTree]) -> FormulaTree:
    """Flat, so that a long sum is no deep tree."""
    return ("fold", " ".join(operators[: len(operands) - 1]), *operands) if len(operands) > 1 else operands[0]


def _compared(left: Syntax, operator: Syntax, right: Syntax) -> FormulaTree:
    column, text = (right, left) if left.kind == "string" else (left, right)
    if text.kind != "string":
        return operator.text, _tree(left), _tree(right)
    if operator.text not in ("==", "!=") or column.kind not in ("name", "quoted"):
        raise ModelError(text.span, "a string can only be compared with a column, by '==' or '!='")
    same = ("is", ("column", column.text.strip("`")), text.text[1:-1])
    return same if operator.text == "==" else ("not", same)


def _call(syntax: Syntax) -> FormulaTree:
    name, *arguments = syntax.parts
    if name.text in _BASES:
        raise ModelError(syntax.span, f"{name.text}(...) gives several columns, so it cannot be inside a function")
    if name.text != "I" and name.text not in FORMULA_FUNCTIONS:
        known = ("I", *_BASES, *FORMULA_FUNCTIONS)
        hint = did_you_mean(name.text, known, f"A formula's functions are: {', '.join(known)}.")
        hint = f"Write {_FROM_R[name.text]}(...)." if name.text in _FROM_R else hint
        raise ModelError(name.span, f"unknown function '{name.text}'", hint)
    count = 1 if name.text == "I" else FORMULA_FUNCTIONS[name.text].nin
    if len(arguments) != count:
        raise ModelError(syntax.span, f"{name.text} takes {'one argument' if count == 1 else 'two arguments'}")
    return _tree(arguments[0]) if name.text == "I" else (name.text, *map(_tree, arguments))


def _spelling(syntax: Syntax) -> str:
    """Spaced as R prints it. Like the fingerprint, a label must not depend on how the model is spaced."""
    kind, parts = syntax.kind, syntax.parts
    if not parts:
        return syntax.text.strip("`")
    if kind == "call":
        return f"{parts[0].text}({', '.join(map(_spelling, parts[1:]))})"
    if kind not in _BINDING:
        return ""  # `_tree` refuses it
    looser = _BINDING[: _BINDING.index(kind) + 1]
    words = [f"({_spelling(part)})" if part.kind in looser else _spelling(part) for part in parts]
    if kind in ("choice", "negation"):
        return ("{} if {} else {}" if kind == "choice" else "not {}").format(*words)
    if kind == "factors":
        return "".join(" * " if word == "*" else word for word in words)
    return {"signed": "", "power": "^", "any_of": " or ", "all_of": " and "}.get(kind, " ").join(words)
