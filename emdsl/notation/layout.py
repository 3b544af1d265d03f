"""What every format prints: formulas as a small tree of symbols, and a document made of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction

# How tightly a formula holds together. A sum sign is OPEN: it takes in the whole product to its right.
CLAUSE, RELATION, SUM, OPEN, PRODUCT, ATOM = range(6)


@dataclass(frozen=True)
class Name:
    """A variable, set in italics."""

    text: str


@dataclass(frozen=True)
class Word:
    """A number, a label, a function's name or a phrase, set upright."""

    text: str


@dataclass(frozen=True)
class Sign:
    """An operator or a lone bracket. A line may break before one that is `spaced`."""

    text: str
    spaced: bool = True


@dataclass(frozen=True)
class Row:
    items: tuple[Math, ...]
    level: int = ATOM


@dataclass(frozen=True)
class Indexed:
    """An element of an array. The `tag` tells apart arrays that share a letter."""

    base: Math
    subscript: Math | None
    tag: Math | None = None


@dataclass(frozen=True)
class Power:
    base: Math
    exponent: Math


@dataclass(frozen=True)
class Ratio:
    top: Math
    bottom: Math

    def sides(self) -> tuple[Math, Math]:
        """With the brackets that they need on either side of a slash."""
        top, bottom = (Fenced(side) if isinstance(side, Ratio) else side for side in (self.top, self.bottom))
        return held(top, PRODUCT), held(bottom, ATOM)


@dataclass(frozen=True)
class Root:
    body: Math


@dataclass(frozen=True)
class Fenced:
    body: Math
    left: str = "("
    right: str = ")"


@dataclass(frozen=True)
class Large:
    """A sum or integral sign, with its limits."""

    sign: str
    below: Math | None
    above: Math | None = None


@dataclass(frozen=True)
class Cases:
    """Values with their conditions, then the value that holds otherwise."""

    branches: tuple[tuple[Math, Math], ...]
    otherwise: Math

    def rows(self) -> list[tuple[Math, Math]]:
        rows: list[tuple[Math, Math]] = [(value, phrase(Word("if"), test)) for value, test in self.branches]
        return [*rows, (self.otherwise, Word("otherwise"))]

    def in_line(self) -> Math:
        return Fenced(joined((phrase(*row) for row in self.rows()), Sign(";", False), SPACE, level=CLAUSE), "{", "}")


Math = Name | Word | Sign | Row | Indexed | Power | Ratio | Root | Fenced | Large | Cases

TIMES, SPACE, GAP = Sign(""), Sign(" "), Sign("   ")
COMMA, MINUS, DOT = Sign(",", False), Sign("−", False), Sign("·", False)


@dataclass(frozen=True)
class Paragraph:
    parts: tuple[str | Math, ...]


@dataclass(frozen=True)
class Heading:
    parts: tuple[str | Math, ...]


@dataclass(frozen=True)
class Formulas:
    lines: tuple[Math, ...]


@dataclass(frozen=True)
class Vertex:
    """One statement in the diagram, with all that it depends on."""

    label: Math
    observed: bool
    plates: tuple[Math, ...]  # outermost first
    parameters: Math | None
    inputs: Math | None
    parents: tuple[int, ...]  # earlier vertices
    lag: Math | None  # the step at which it uses its own value


@dataclass(frozen=True)
class Diagram:
    vertices: tuple[Vertex, ...]


Block = Paragraph | Heading | Formulas | Diagram


@dataclass(frozen=True)
class Section:
    title: str
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Document:
    title: str
    sections: tuple[Section, ...]


def say(*parts: str | Math) -> Paragraph:
    return Paragraph(parts)


def display(*lines: Math) -> Formulas:
    return Formulas(lines)


def listed(items: Iterable[Math]) -> list[str | Math]:
    """`a, b and c`, as parts of a paragraph."""
    parts = [part for item in items for part in (", ", item)][1:]
    return [*parts[:-2], " and ", parts[-1]] if len(parts) > 1 else list(parts)


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def level_of(node: Math) -> int:
    return node.level if isinstance(node, Row) else ATOM


def held(node: Math, level: int) -> Math:
    """In brackets, unless it holds together as tightly as `level`."""
    return node if level_of(node) >= level else Fenced(node)


def joined(items: Iterable[Math], *between: Math, level: int) -> Math:
    parts = [part for item in items for part in (*between, item)][len(between) :]
    return parts[0] if len(parts) == 1 else Row(tuple(parts), level)


def phrase(*items: Math) -> Math:
    return joined(items, SPACE, level=CLAUSE)


def commas(items: Iterable[Math]) -> Math:
    return joined(items, COMMA, TIMES, level=CLAUSE)


def related(sign: str, *sides: Math) -> Math:
    return joined(sides, Sign(sign), level=RELATION)


def given(what: Math, conditions: Sequence[Math]) -> Math:
    return Row((what, Sign("|"), commas(conditions)), CLAUSE) if conditions else what


def noted(formula: Math, note: str) -> Math:
    return Row((formula, GAP, Word(f"({note})")), CLAUSE)


def indexed(base: Math, subscripts: Iterable[Math], tag: Math | None = None) -> Math:
    at = list(subscripts)
    return Indexed(base, joined(at, COMMA, level=CLAUSE) if at else None, tag) if at or tag else base


def signed_sum(terms: Sequence[tuple[bool, Math]]) -> Math:
    """From each term's size, and whether it is subtracted."""
    items: list[Math] = []
    for negative, term in terms:
        parts = [held(term, OPEN if negative else SUM)]
        if isinstance(parts[0], Row) and parts[0].level == SUM:  # a sum that is added joins this one
            parts = list(parts[0].items)
            negative = parts[0] == MINUS
            del parts[: int(negative)]
        items += ([Sign("−" if negative else "+")] if items else [MINUS] * negative) + parts
    return items[0] if len(items) == 1 else Row(tuple(items), SUM)


def plus(*terms: Math) -> Math:
    return signed_sum([(False, term) for term in terms])


def minus(left: Math, right: Math) -> Math:
    return signed_sum([(False, left), (True, right)])


def product(*factors: Math) -> Math:
    if len(factors) < 2:
        return factors[0] if factors else Word("1")
    last = held(factors[-1], OPEN)
    items = [*[held(factor, PRODUCT) for factor in factors[:-1]], last]
    return joined(items, TIMES, level=min(level_of(last), PRODUCT))


def raised(base: Math, exponent: Math) -> Math:
    crowded = isinstance(base, Ratio | Power | Root | Cases) or (isinstance(base, Indexed) and base.tag is not None)
    return Power(Fenced(base) if crowded else held(base, ATOM), exponent)


def summed(indices: Iterable[Math], body: Math) -> Math:
    at = list(indices)
    return Row((Large("∑", joined(at, COMMA, level=CLAUSE)), TIMES, held(body, OPEN)), OPEN) if at else body


def integral(variable: Math, body: Math, low: Math | None = None, high: Math | None = None) -> Math:
    return Row((Large("∫", low, high), TIMES, held(body, OPEN), TIMES, Word("d"), variable), OPEN)


def call(name: str | Math, *arguments: Math) -> Math:
    return Row((Word(name) if isinstance(name, str) else name, Fenced(commas(arguments))))


def bracketed(name: str | Math, body: Math) -> Math:
    return Row((Word(name) if isinstance(name, str) else name, Fenced(body, "[", "]")))


def logarithm(of: Math, name: str = "log") -> Math:
    if isinstance(of, Name | Word | Indexed) or (isinstance(of, Fenced) and of.left != "("):
        return Row((Word(name), TIMES, of), PRODUCT)
    return call(name, of)


def indicator(condition: Math) -> Math:
    return Fenced(condition, "[", "]")


def is_simple_fraction(value: Fraction) -> bool:
    """Whether it reads better over a line than as a decimal."""
    return max(abs(value.numerator), value.denominator) < 10 or 10**30 % value.denominator != 0


def number(value: Fraction | float) -> Math:
    if value < 0:
        return signed_sum([(True, number(-value))])
    if value == float("inf"):
        return Word("∞")
    exact = Fraction(repr(value)) if isinstance(value, float) else Fraction(value)
    if exact.denominator > 1 and is_simple_fraction(exact) and exact.denominator < 10**6:
        return Ratio(number(Fraction(exact.numerator)), number(Fraction(exact.denominator)))
    decimal = Context(prec=15).divide(exact.numerator, exact.denominator).normalize()
    return Word(format(decimal, "f" if abs(decimal.adjusted()) < 10 else "e"))
