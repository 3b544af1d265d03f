"""Names that spell a short formula in full, such as `log_share` or `sum_x_times_y`. A longer formula has none."""

from __future__ import annotations

from collections.abc import Callable, Collection

from emdsl.algebra.build import ONE, base_and_exponent, delta_sides, mul, neg, whole_number
from emdsl.algebra.expr import Add, Apply, Expr, Index, Mul, Pow, Ref, Sum, factors_of, symbol_of

LONGEST = 36
BY_ROLE = {"seen": "{}_seen", "extent": "n_{}", "size": "size_of_{}", "numbers": "labels_of_{}"}
BY_EXPONENT = {1: "{}", 2: "{}_squared", -1: "one_over_{}", -2: "one_over_{}_squared"}
OPERATORS = ("E_", "Var_", "Cov_", "log_", "exp_")  # E_u_squared would be read as the mean of the square
SPELLED_FUNCTIONS = ("log", "exp", "sin", "cos", "abs", "sigmoid", "softplus", "lgamma")

ArrayName = Callable[[Ref], str | None]


def given_name(expr: Ref) -> str | None:
    """Of an array that is not computed."""
    symbol = symbol_of(expr)
    if symbol is None or symbol.role in ("position", "labels", "nodes") or "#" in symbol.name:
        return None
    if symbol.role in ("weight", "first", "previous", "soft"):
        return symbol.role
    return BY_ROLE.get(symbol.role, "{}").format(symbol.name)


def short_name(expr: Expr, array_name: ArrayName = given_name, rows: Collection[str] = ()) -> str:
    """Empty where no short name would say all of the formula. A sum in a name is always over one of `rows`."""

    def whole(node: Expr) -> str | None:
        name = array_name(node) if isinstance(node, Ref) and node.args == node.free else None
        return None if name and node is not expr and name.startswith("sum_") else name

    def simple(node: Expr) -> str | None:
        if isinstance(node, Apply) and node.name in SPELLED_FUNCTIONS:
            return (name := whole(node.args[0])) and f"{node.name}_{name}"
        base, exponent = base_and_exponent(node)
        pattern = BY_EXPONENT.get(whole_number(exponent) or 0)
        name = whole(base)
        if not (pattern and name) or (exponent != ONE and name.startswith(OPERATORS)):
            return None
        return pattern.format(name)

    def spell(node: Expr) -> str | None:
        if isinstance(node, Mul):  # only the last factor may be a power, or the name could be read in two ways
            *first, last = sorted(node.args, key=lambda f: (not isinstance(f, Ref), not f.has("soft"), simple(f) or ""))
            if len(first) == 1 and whole(last) and whole(last) == whole(first[0]):
                return None if str(whole(last)).startswith(OPERATORS) else f"{whole(last)}_outer"
            names = [*map(whole, first), simple(last) if first and not isinstance(last, Pow) else None]
            return "_times_".join(filter(None, names)) if all(names) else None
        if isinstance(node, Add) and len(node.args) == 2 and node is expr:
            left, right = node.args if whole(node.args[0]) else node.args[::-1]
            sign, right = ("plus", right) if whole(right) else ("minus", neg(right))
            return f"{whole(left)}_{sign}_{whole(right)}" if whole(left) and whole(right) else None
        if isinstance(node, Sum) and len(node.bound) == 1 and node.bound[0].dim in rows:
            factors = [f for f in factors_of(node.args[0]) if not ((s := symbol_of(f)) and s.role == "weight")]
            labels = {f: whole(sides[1]) for f in factors if (sides := delta_sides(f, node.free))}
            rest = mul(*[factor for factor in factors if factor not in labels])
            name = "count" if rest == ONE else (summand := spell(rest)) and f"sum_{summand}"
            return "_by_".join(filter(None, [name, *labels.values()])) if name and all(labels.values()) else None
        if sides := delta_sides(node, node.free):
            return (label := whole(sides[1])) and f"{label}_indicator"
        return f"positions_in_{node.dim}" if isinstance(node, Index) else simple(node)

    name = "one" if expr == ONE else spell(expr) or ""
    return name if len(name) <= LONGEST or isinstance(expr, Ref) else ""


def shape_note(indices: tuple[Index, ...]) -> str:
    return f"[{', '.join(index.dim.lstrip('#') for index in indices)}]" if indices else ""
