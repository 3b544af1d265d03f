"""The formula of a design, as data.

A formula is a tuple of terms in R's order. A term is a tuple of predictors, and the intercept is the term with none. A
predictor is a label and a tree, which is one of:

    ("column", name)    ("number", value)    (function or operator, tree, ...)    ("is", column, label)
    ("fold", "+ -", tree, tree, tree), whose operators stand between the trees and apply from the left

or, at the root only, ("factor", tree), ("factor", tree, reference), ("poly", tree, degree) and ("spline", tree, df).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

FormulaTree = tuple[Any, ...]
Formula = tuple[tuple[tuple[str, FormulaTree], ...], ...]

FORMULA_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "abs", "sign")},
    **{name: getattr(np, name) for name in ("floor", "sin", "cos", "tan", "tanh")},
    **{"ceiling": np.ceil, "round": np.rint, "atan": np.arctan, "min": np.minimum, "max": np.maximum},
}


def predictors_of(formula: Formula) -> dict[str, FormulaTree]:
    return dict(predictor for term in formula for predictor in term)


def columns_in(tree: FormulaTree, parent: str = "") -> Iterator[tuple[str, bool]]:
    """Each column that a tree reads, and whether it reads it as labels."""
    if tree[0] == "column":
        yield tree[1], parent in ("factor", "is")
    for part in tree:
        if isinstance(part, tuple):
            yield from columns_in(part, tree[0])


def formula_columns(formula: Formula) -> dict[str, bool]:
    """The columns that a formula reads, and whether it needs the labels of each."""
    found: dict[str, bool] = {}
    for tree in predictors_of(formula).values():
        for name, labels in columns_in(tree):
            found[name] = found.get(name, False) or labels
    return found
