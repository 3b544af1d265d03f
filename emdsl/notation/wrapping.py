"""Break a long formula into lines, at its loosest operators first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from emdsl.notation.layout import (
    GAP,
    PRODUCT,
    SPACE,
    SUM,
    Cases,
    Fenced,
    Indexed,
    Large,
    Math,
    Name,
    Power,
    Ratio,
    Root,
    Row,
    Sign,
    Word,
    joined,
    raised,
)

Measure = Callable[[Math], float]
INDENT = 4
BREAK = Row(())  # asks for a new line, unless this one has hardly begun
SCRIPT = 0.72  # the size of a subscript


def typeset_width(node: Math | None) -> float:
    """Roughly, in characters, where fractions are stacked and subscripts are small."""
    match node:
        case None:
            return 0
        case Name() | Word():
            return len(node.text) * (1.15 if isinstance(node, Name) else 1)
        case Sign():
            return len(node.text) + (0.4 if not node.text.strip() else 1.5 if node.spaced else 0)
        case Row():
            return sum(map(typeset_width, node.items))
        case Indexed():
            return typeset_width(node.base) + SCRIPT * max(typeset_width(node.subscript), typeset_width(node.tag))
        case Power():
            return typeset_width(node.base) + SCRIPT * typeset_width(node.exponent)
        case Ratio():
            return max(typeset_width(node.top), typeset_width(node.bottom)) + 0.6
        case Root() | Fenced():
            return typeset_width(node.body) + 2.2
        case Large():
            return max(3, SCRIPT * typeset_width(node.below), SCRIPT * typeset_width(node.above)) + 0.4
    return 4 + sum(max(map(typeset_width, column)) for column in zip(*node.rows()))


def is_tall(node: Math) -> bool:
    if isinstance(node, Row):
        return any(map(is_tall, node.items))
    if isinstance(node, Fenced | Root):
        return is_tall(node.body)
    return is_tall(node.base) if isinstance(node, Indexed | Power) else not isinstance(node, Name | Word | Sign)


def _pieces(node: Math, width: float, measure: Measure) -> list[list[Math]]:
    """Runs of symbols, between which a line may break."""
    if measure(node) <= width:
        return [[node]]
    match node:
        case Word() if " " in node.text:
            return [[*[SPACE] * bool(n), Word(word)] for n, word in enumerate(node.text.split(" "))]
        case Cases():
            return _pieces(node.in_line(), width, measure)
        case Root():
            return _pieces(raised(node.body, Word("1/2")), width, measure)
        case Ratio():
            return _pieces(joined(node.sides(), Sign("/"), level=PRODUCT), width, measure)
        case Fenced():
            pieces = _pieces(node.body, width - 2, measure)
            pieces[0].insert(0, Sign(node.left, False))
            pieces[-1].append(Sign(node.right, False))
            return pieces
        case Power() | Indexed():
            pieces = _pieces(node.base, width - 2, measure)
            pieces[-1][-1] = dataclasses.replace(node, base=pieces[-1][-1])
            return pieces
        case Row():
            return _row_pieces(node, width, measure)
    return [[node]]


def _row_pieces(row: Row, width: float, measure: Measure) -> list[list[Math]]:
    pieces: list[list[Math]] = [[]]
    broken = False
    for place, item in enumerate(row.items):
        if isinstance(item, Sign) and item.spaced and pieces[-1] and not isinstance(row.items[place - 1], Large):
            pieces.append([BREAK] * (broken and item != GAP))
        first, *rest = _pieces(item, width - min(measure(Row(tuple(pieces[-1]))), width / 4), measure)
        broken = bool(rest) and row.level <= SUM  # a term that takes several lines shares them with no other
        if broken and len(pieces) > 1:
            pieces[-1].insert(0, BREAK)
        pieces[-1] += first
        pieces += rest
    return pieces


def wrapped(formula: Math, width: float, measure: Measure = typeset_width) -> list[Math]:
    """The lines after the first are to be indented."""
    if measure(formula) <= width:
        return [formula]
    lines: list[list[Math]] = [[]]
    used = 0.0
    for piece in _pieces(formula, width - INDENT, measure):
        wanted, piece = piece[0] is BREAK and used > width / 4, [item for item in piece if item is not BREAK]
        size = measure(Row(tuple(piece)))
        if lines[-1] and (wanted or used + size > width):
            lines.append([])
            used = INDENT
        lines[-1] += piece
        used += size
    return [Row(tuple(line)) for line in lines]
