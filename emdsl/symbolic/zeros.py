"""Where a product needs the rule 0 log 0 = 0, which the runtime has throughout and SymPy has nowhere."""

from __future__ import annotations

import math

from emdsl.algebra.build import split_number
from emdsl.algebra.expr import Add, Const, Expr, Mul, Output, Pow, Ref, Sum, call_of, is_apply, symbol_of
from emdsl.algebra.signs import CONDITIONS, is_condition
from emdsl.derive.density.densities import FAR
from emdsl.language.model import Model

_WITH_ZERO = ("count", "binary", "nonnegative", "unit", "simplex")
_RESTRICTED = ("truncated_normal_posterior", "gamma_posterior")  # where they are given bounds


def is_infinite(node: Expr) -> bool:
    return isinstance(node, Const) and abs(node.value) in (math.inf, FAR.value)


class Zeros:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.known: dict[int, bool] = {}

    def may_vanish(self, node: Expr) -> bool:
        """Whether it can be exactly 0 at ordinary values of the parameters."""
        if is_condition(node):
            return True
        if symbol := symbol_of(node):
            variable = self.model.variables.get(symbol.name) if symbol.role in ("data", "latent") else None
            return symbol.role in ("numbers", "first") or (variable is not None and variable.support in _WITH_ZERO)
        if call := call_of(node):
            if call.function == "finite_posterior":
                return self.may_be_undefined(call.operands[0].body)
            return self.may_vanish(call.operands[0].body) if not call.function else call.function == "finite_chain"
        if isinstance(node, Add):
            fixed = [term for term in node.args if not term.has("old", "new", "soft")]
            return any(map(self.may_vanish, node.args)) and all(t in fixed or self.may_vanish(t) for t in node.args)
        if isinstance(node, Pow):
            return split_number(node.args[1])[0] > 0 and self.may_vanish(node.args[0])
        if isinstance(node, Mul | Sum) or is_apply(node, "where", "select", "min", "max", "abs", "floor"):
            return any(map(self.may_vanish, node.args[is_apply(node, "where", "select") :]))
        return isinstance(node, Const) and node.value == 0

    def may_be_undefined(self, node: Expr) -> bool:
        """Whether it can be infinite, or be computed from something that is."""
        if node.form not in self.known:
            self.known[node.form] = self._undefined(node)
        return self.known[node.form]

    def _undefined(self, node: Expr) -> bool:
        if isinstance(node, Ref) and isinstance(node.array, Output):
            # The formulas of probabilities and of restricted moments have a value even where all is impossible.
            call, is_normaliser = node.array.call, node.array.result in ("log_norm", "log_volume")
            if call.function in _RESTRICTED and len(call.operands) > 2:
                return is_normaliser
            if call.function in ("finite_posterior", "finite_chain") and not is_normaliser:
                return False
            return any(self.may_be_undefined(operand.body) for operand in call.operands)
        if is_infinite(node) or (is_apply(node, "log", "log1mexp") and self.may_vanish(node.args[0])):
            return True
        return not (isinstance(node, Ref) or is_apply(node, *CONDITIONS)) and any(map(self.may_be_undefined, node.args))
