"""A checked model's expressions, written in index notation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

from emdsl.algebra import exponentials, matrices
from emdsl.algebra.build import add, apply, const, delta, div, mul, neg, power, ref, replace, sqrt, sub, total, where
from emdsl.algebra.calls import Element, invoke
from emdsl.algebra.expr import Const, Expr, Index, Operand, Role, Sign, Symbol
from emdsl.algebra.signs import is_unit
from emdsl.language import model as tree
from emdsl.language.trees import longest_lag

Scope = Mapping[str, Expr]  # loop variables, and the arguments of a user's distribution


class Lag(NamedTuple):
    """Which subscript of an element means an earlier step, and how much earlier."""

    axis: int
    steps: int


Reader = Callable[[tuple[Expr, ...], Lag | None], Expr]

NONNEGATIVE = ("positive", "nonnegative", "count", "generator")  # a generator's symbol stands for its rates
UNIT = ("unit", "open_unit", "binary", "simplex")


def variable_symbol(variable: tree.Variable, role: Role) -> Symbol:
    kind: str = variable.domain if variable.role == "param" else variable.support
    sign: Sign = "any"
    if kind in NONNEGATIVE or (kind == "between" and variable.bounds[0] >= 0):
        sign = "nonnegative"
    elif kind in UNIT:
        sign = "binary" if kind == "binary" else "unit"
    made = matrices.Orthogonal if kind == "orthogonal" else Symbol
    return made(variable.name, role, variable.dims, sign, labels=variable.labels)


def previous_step(time: Expr, dim: str, steps: int = 1) -> Expr:
    """The first step of its sequence, where there is none that far back."""
    if steps > 1:
        step = Index(dim)
        back = Operand((step,), previous_step(step, dim))
        (earlier,) = invoke("steps_back", [back], {f"step_less_{steps}": (dim,)}, steps=steps)
        return earlier(time)
    return ref(Symbol(dim, "previous", (dim,), labels=dim), time) if steps else time


def early_steps(time: Expr, dim: str, count: int) -> Expr:
    """1 at the first `count` steps of each sequence."""
    early = delta(previous_step(time, dim, count), previous_step(time, dim, count - 1))
    if not isinstance(time, Index):
        return early
    first = ref(first_step(dim), time)  # the rule for chains finds the first step by this symbol
    return first if count == 1 else apply("not", mul(apply("not", first), apply("not", early)))


def stepped_back(subscripts: tuple[Expr, ...], dims: tuple[str, ...], lag: Lag | None) -> tuple[Expr, ...]:
    return tuple(
        previous_step(each, dims[axis], lag.steps) if lag and axis == lag.axis else each
        for axis, each in enumerate(subscripts)
    )


def first_step(dim: str) -> Symbol:
    return Symbol(dim, "first", (dim,), "unit")


def given(symbol: Symbol) -> Reader:
    """Reads an array that is known at every step."""
    return lambda subscripts, lag: ref(symbol, *stepped_back(subscripts, symbol.dims, lag))


def _of_square(function: Callable[[Expr, Index, Index], Expr], matrix: Element, dim: str, at: tuple[Expr, ...]) -> Expr:
    """The element `at` of a function of the last two axes."""
    row, column = Index(dim), Index(dim)
    return replace(function(matrix(*at[:-2], row, column), row, column), {row: at[-2], column: at[-1]})


class Translator:
    def __init__(self, model: tree.Model) -> None:
        self.model = model
        roles: dict[str, Role] = {"const": "const", "param": "old", "input": "data", "observed": "data"}
        self.symbols = {
            name: variable_symbol(variable, roles[variable.role])
            for name, variable in model.variables.items()
            if variable.role != "latent"
        }
        self.readers: dict[str, Reader] = {name: given(symbol) for name, symbol in self.symbols.items()}
        for name, variable in model.variables.items():
            if variable.role == "const" and variable.dims:  # the compiler's own, which no setting changes
                self.readers[name] = partial(lambda value, at, lag: value, const(variable.value))

    def initial_steps(self, draw: tree.Draw, scope: Scope) -> Expr:
        """1 at the steps that `initially` serves."""
        lag = longest_lag(draw.distribution)
        time = lag.of if lag else draw.loops[-1].index
        return early_steps(scope[time.name], str(time.labels), lag.steps if lag else 1)

    def usual_size(self, dim: str) -> int | None:
        """As the text has it, though a setting may change it."""
        dimension = self.model.dimensions.get(dim)
        return len(dimension.labels) if dimension and dimension.labels else None

    def fixed_size(self, dim: str) -> int | None:
        dimension = self.model.dimensions.get(dim)
        return None if dimension is None or dimension.labels is None or dimension.settable else len(dimension.labels)

    def numbers(self, dim: str) -> Symbol:
        dimension = self.model.dimensions[dim]
        values = tuple(label for label in dimension.labels or () if isinstance(label, int))
        if not values or len(values) != self.fixed_size(dim):
            return Symbol(dim, "numbers", (dim,), "nonnegative" if dimension.settable else "any")
        if min(values) < 0:
            return Symbol(dim, "numbers", (dim,), "any", values)
        return Symbol(dim, "numbers", (dim,), "binary" if max(values) <= 1 else "nonnegative", values)

    def label(self, dim: str, value: tree.LabelText) -> Expr:
        dimension = self.model.dimensions[dim]
        if dimension.settable:
            return const(int(value))
        if dimension.labels is None:
            return ref(Symbol(repr(value), "position", (), labels=dim))
        return const(dimension.labels.index(value))

    def __call__(self, node: tree.Node, scope: Scope, *at: Expr) -> Expr:
        """The element of `node` at the subscripts `at`; a scalar broadcasts."""
        at = at if node.shape else ()
        match node:
            case tree.Number():
                return const(node.value)
            case tree.Size():
                size = self.fixed_size(node.dim)
                return ref(Symbol(node.dim, "size", sign="nonnegative")) if size is None else const(size)
            case tree.LoopIndex():
                return scope[node.name]
            case tree.Previous():
                return self(node.of, scope)
            case tree.Label():
                return self.label(str(node.labels), node.value)
            case tree.LabelValue():
                return ref(self.numbers(str(node.of.labels)), self(node.of, scope, *at))
            case tree.LabelOf():
                return apply("label_of", ref(Symbol(str(node.labels), "labels")), self(node.of, scope, *at))
            case tree.Use():
                if node.name in scope:
                    return scope[node.name]
                if self.model.variables[node.name].domain == "generator":
                    rates = partial(ref, self.symbols[node.name])
                    dim = self.symbols[node.name].dims[-1]
                    return _of_square(exponentials.generator, rates, dim, self.subscripts(node.indices, scope, at))
                lags = (Lag(axis, i.steps) for axis, i in enumerate(node.indices) if isinstance(i, tree.Previous))
                return self.readers[node.name](self.subscripts(node.indices, scope, at), next(lags, None))
            case tree.Pick():
                return self(node.of, scope, *self.subscripts(node.indices, scope, at))
            case tree.Choice():
                branches = (self(branch, scope, *at) for branch in (node.then, node.otherwise))
                return where(self(node.condition, scope, *at), *branches)
            case tree.ListOf():
                return apply("select", at[0], *[self(item, scope, *at[1:]) for item in node.items])
            case tree.Total():
                index = Index(str(node.index.labels))
                return total([index], self(node.body, {**scope, node.index.name: index}, *at))
        assert isinstance(node, tree.Operation)
        return self._whole_operation(node, scope, at) or self._scalar_operation(node, scope, at)

    def subscripts(self, indices: tuple[tree.Node | None, ...], scope: Scope, at: tuple[Expr, ...]) -> tuple[Expr, ...]:
        kept = iter(at)
        return tuple(next(kept) if index is None else self(index, scope) for index in indices)

    def _whole_operation(self, node: tree.Operation, scope: Scope, at: tuple[Expr, ...]) -> Expr | None:
        if node.operator == "eye":
            return delta(*at)
        first = node.operands[0]
        if node.operator == "diag":
            return mul(delta(*at), self(first, scope, at[0]))
        if node.operator == "transpose":
            return self(first, scope, *at[:-2], at[-1], at[-2])
        if node.operator in ("expm", "generator"):
            return _of_square(getattr(exponentials, node.operator), partial(self, first, scope), node.shape[-1], at)
        if node.operator == "@":
            second, inner, kept = node.operands[1], Index(first.shape[-1]), len(first.shape) - 1
            if len(second.shape) <= 2:
                right = (inner, *at[kept:])
            else:  # stacks of matrices, as in NumPy
                lead = len(second.shape) - 2
                right = (*(at[:lead] if kept == 0 else at[-2 - lead : -2]), inner, at[-1])
                return total(
                    [inner], mul(self(first, scope, *at[:-1][len(at) - 1 - kept :], inner), self(second, scope, *right))
                )
            return total([inner], mul(self(first, scope, *at[:kept], inner), self(second, scope, *right)))
        if node.operator == "softmax":
            index = Index(node.shape[-1])
            return replace(matrices.softmax(self(first, scope, *at[:-1], index), index), {index: at[-1]})
        if node.operator == "stationary":
            row, column = Index(node.shape[-1]), Index(node.shape[-1])
            move = self(first, scope, *at[:-1], row, column)
            return replace(matrices.stationary(move, row, column), {column: at[-1]})
        if node.operator in ("min", "max") and len(node.operands) == 1:
            index = Index(first.shape[0])
            values = Operand((index,), self(first, scope, index))
            (place,) = invoke(f"place_of_{node.operator}", [values], {f"{node.operator}_at": ()})
            return replace(values.body, {index: place()})
        return None

    def _scalar_operation(self, node: tree.Operation, scope: Scope, at: tuple[Expr, ...]) -> Expr:
        args = [self(operand, scope, *at) for operand in node.operands]
        match node.operator:
            case "==" | "!=":
                same = delta(*args) if node.operands[0].labels else apply("eq", *args)
                return same if node.operator == "==" else apply("not", same)
            case ">" | ">=":
                return apply("lt" if node.operator == ">" else "le", args[1], args[0])
            case "<" | "<=":
                return apply("lt" if node.operator == "<" else "le", *args)
            case "and":
                return mul(*map(_truth, args))
            case "or":
                return apply("not", mul(*[apply("not", arg) for arg in args]))
            case "min" | "max":
                return reduce(lambda a, b: apply(node.operator, a, b), args)
            case "%":
                if isinstance(args[0], Const) and isinstance(args[1], Const) and args[1].value:
                    return Const(args[0].value % args[1].value)
                return apply("mod", *args)
        simple: dict[str, Callable[..., Expr]] = {
            "+": add,
            "-": sub,
            "*": mul,
            "/": div,
            "^": power,
            "neg": neg,
            "sqrt": sqrt,
        }
        return simple[node.operator](*args) if node.operator in simple else apply(node.operator, *args)


def _truth(expr: Expr) -> Expr:
    return expr if is_unit(expr) else apply("not", apply("not", expr))
