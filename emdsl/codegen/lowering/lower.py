"""From expressions to array operations."""

from __future__ import annotations

from fractions import Fraction

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    base_and_exponent,
    const,
    log,
    magnitude,
    mul,
    neg,
    power,
    split_number,
    whole_number,
)
from emdsl.algebra.calculus import summed_exponents
from emdsl.algebra.expr import (
    SOFT,
    Add,
    Apply,
    Call,
    Const,
    Expr,
    Index,
    Mul,
    Pow,
    Ref,
    Sum,
    Symbol,
    factors_of,
    free_in,
    is_apply,
    symbol_of,
    terms_of,
)
from emdsl.algebra.signs import is_nonnegative, is_unit
from emdsl.codegen.lowering.calls import lower_call
from emdsl.codegen.lowering.contractions import lower_sum
from emdsl.codegen.lowering.operands import in_full
from emdsl.codegen.lowering.placement import number_text
from emdsl.codegen.lowering.references import inference, lower_ref
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.program import ATOM, POWER, PRODUCT, Op, literal
from emdsl.codegen.text.values import Tensor, slots

FUNCTIONS = {
    **{name: f"np.{name}({{0}})" for name in ("exp", "sin", "cos", "abs", "sign", "floor", "round")},
    "atan2": "np.arctan2({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "max": "np.maximum({0}, {1})",
    "mod": "np.mod({0}, {1})",
    "place": "indicator({0})",
    "clamp": "np.clip({0} + {1}, 0, {2} - 1)",
    "pi": "np.pi",
}
COMPARISONS = {
    "delta": "{0} == {1}",
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "not": "{0} == 0",
    "isnan": "np.isnan({0})",
    "close": "np.isclose({0}, {1}, rtol=1e-12, atol=0)",
}


class Lowering(Workspace):
    """Chooses the operations for each kind of node."""

    def call(self, call: Call, batch: tuple[Index, ...]) -> Op:
        return lower_call(self, call, batch)

    def _lower(self, expr: Expr) -> Tensor:
        if isinstance(expr, Index):
            return Tensor(self.scope.add("np.arange({0})", self.extent(expr.dim)), (expr,))
        if isinstance(expr, Ref):
            return lower_ref(self, expr)
        if isinstance(expr, Add | Sum) and (combined := self.tables.combine(expr)):
            return combined
        if isinstance(expr, Sum):
            return lower_sum(self, expr)
        if isinstance(expr, Add):
            return self.added([self.signed(term) for term in self.grouped(expr.args, add)], expr.free)
        if isinstance(expr, Mul):
            return self._product(expr)
        if isinstance(expr, Pow):
            return self._power(*expr.args)
        assert isinstance(expr, Apply)
        return self._apply(expr)

    def _divides(self, factor: Expr) -> bool:
        base, exponent = base_and_exponent(factor)
        safe = self.exact_division or (isinstance(base, Ref) and isinstance(base.array, Symbol) and not is_unit(base))
        return isinstance(exponent, Const) and exponent.value < 0 and safe and bool(base.sources)

    def _product(self, expr: Mul) -> Tensor:
        weight, *_, design = sorted(expr.args, key=self.is_design)
        weighs = len(expr.args) == 2 and (symbol := symbol_of(weight)) and symbol.role == "weight"
        plain = weighs and self.is_design(design) and self.scope is self.stages["prepare"]
        if plain and (values := self(design)).axes[-1:] == weight.free:  # weights that are all 1 then make no copy
            return Tensor(self.tables.weighted(values.op, expr), values.axes)
        number, rest = split_number(expr)
        factors = [const(magnitude(number))] * (abs(number) != 1) + list(factors_of(rest))
        if self.home(frozenset()) is self.scope and len(factors) > 1:
            early = [
                f
                for f in factors
                if f.sources
                and self.home(f.sources) is self.stages["coefficients"]
                and self.scope is not self.stages["coefficients"]
            ]
            if early and abs(number) != 1 and len(early) < len(factors) - 1:
                factors = [mul(factors[0], *early), *[f for f in factors[1:] if f not in early]]
        factors = self.grouped(factors, mul)
        below = [factor for factor in factors if self._divides(factor) and self.home(factor.sources) is self.scope]
        above = [self(factor) for factor in factors if factor not in below] or [self(ONE)]
        template = " * ".join(f"{{{n}}}" for n in range(len(above))) + "".join(
            f" / {{{len(above) + n}}}" for n in range(len(below))
        )
        operands = above + [self(power(factor, -1)) for factor in below]
        return self.elementwise("-" * (number < 0) + template, operands, binds=PRODUCT, needs=PRODUCT)

    def _power(self, base: Expr, exponent: Expr) -> Tensor:
        whole = whole_number(exponent)
        if base.sources and not isinstance(exponent, Const) and is_nonnegative(base):
            return self.elementwise("np.exp({0})", [self(mul(exponent, log(base)))])
        if not base.sources or not isinstance(exponent, Const):
            function = "finite_power" if base.sources else "np.float_power"
            return self.elementwise(function + "({0}, {1})", [self(base), self(exponent)])
        if exponent.value < 0:
            if self._divides(Pow(base, exponent)):
                return self.elementwise("1 / {0}", [self(power(base, neg(exponent)))], binds=PRODUCT, needs=POWER)
            if exponent.value < -1 and is_apply(base, "softplus", "sigmoid", "normal_cdf"):  # their tails underflow
                return self.elementwise(f"inverse_power({{0}}, {number_text(-exponent.value)})", [self(base)])
            return self.elementwise("reciprocal({0})", [self(power(base, neg(exponent)))])
        if exponent.value == Fraction(1, 2):
            return self.elementwise("np.sqrt({0})", [self(base)])
        return self.elementwise(
            f"{{0}} ** {whole or number_text(exponent.value)}", [self(base)], binds=POWER, needs=ATOM
        )

    def _apply(self, expr: Apply) -> Tensor:
        name, args = expr.name, expr.args
        if name == "log" and args[0] == ZERO:
            return Tensor(self.scope.add("LOG_ZERO", cheap=True, fresh=False), ())
        if name == "log" and ONE in terms_of(args[0]) and is_nonnegative(rest := add(args[0], -1)):
            return self.elementwise("np.log1p({0})", [self(rest)])
        if exponents := summed_exponents(expr):
            return self.elementwise("np.logaddexp({0}, {1})", [self(exponent) for exponent in exponents])
        if name in COMPARISONS:
            return self.elementwise(f"indicator({COMPARISONS[name]})", [self(arg) for arg in args])
        if name == "label_of":
            dim = literal(args[0].array.name if isinstance(args[0], Ref) else "")
            return self.elementwise(f"label_position(g.numbers({dim}), {{0}}, {dim})", [self(args[1])])
        if name == "select" and isinstance(args[0], Index) and args[0] not in (others := free_in(args[1:])):
            axes = self.order(others)
            options = [self.at(arg, axes, full_rank=bool(arg.free)) for arg in args[1:]]
            return Tensor(self.scope.add(f"stack({slots(options)})", *options), (args[0], *axes))
        if name == "where" and symbol_of(args[0]) == SOFT:
            axes = self.order(expr.free)
            soft, hard = (in_full(self, branch, axes) for branch in args[1:])
            return Tensor(self.scope.add("({2} if {0}.hard else {1})", inference(self), soft, hard, fresh=False), axes)
        if name == "where" and isinstance(args[0], Apply) and args[0].name in COMPARISONS and not self._known(args[0]):
            tested = len(args[0].args)
            template = f"np.where({COMPARISONS[args[0].name]}, {slots(args[1:], tested)})"
            if self.home(args[0].sources) is self.scope:
                return self.elementwise(template, [self(arg) for arg in (*args[0].args, *args[1:])])
        function = {"where": "np.where", "select": "pick"}.get(name, name)
        return self.elementwise(FUNCTIONS.get(name, f"{function}({slots(args)})"), [self(arg) for arg in args])
