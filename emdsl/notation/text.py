"""Formulas as Unicode text."""

from __future__ import annotations

from emdsl.notation.layout import (
    TIMES,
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
)
from emdsl.notation.wrapping import INDENT, wrapped

SUPERSCRIPTS = str.maketrans("0123456789−⊤", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻ᵀ")


def _limit(mark: str, node: Math | None) -> str:
    return "" if node is None else mark + (text(node) if isinstance(node, Name | Word) else f"{{{text(node)}}}")


def text(node: Math) -> str:
    match node:
        case Name() | Word():
            return node.text
        case Sign():
            return node.text if not node.spaced else f" {node.text} " if node.text.strip() else node.text or " "
        case Row():
            # A fraction that more factors follow is bracketed, or they would seem to be below the line.
            following = [*node.items[1:], None]
            items = [Fenced(a) if isinstance(a, Ratio) and b == TIMES else a for a, b in zip(node.items, following)]
            return "".join(map(text, items))
        case Indexed():
            tag = "" if node.tag is None else "_" + text(node.tag).replace(" ", "_")
            if isinstance(node.tag, Fenced):  # a serial number
                tag = text(node.tag.body)
            at = "" if node.subscript is None else f"[{text(node.subscript)}]"
            return text(node.base) + tag + at.replace(" − 1", "−1")
        case Power():
            exponent = text(node.exponent)
            whole = exponent.removeprefix("−").isdecimal() and exponent.removeprefix("−").isascii()
            if whole or exponent == "⊤":
                return text(node.base) + exponent.translate(SUPERSCRIPTS)
            return text(node.base) + "^" + (exponent if isinstance(node.exponent, Name | Indexed) else f"({exponent})")
        case Ratio():
            top, bottom = map(text, node.sides())
            return top + ("/" if " " not in top + bottom else " / ") + bottom
        case Root():
            return "√" + (text(node.body) if isinstance(node.body, Name | Word | Indexed) else f"({text(node.body)})")
        case Fenced():
            return node.left + text(node.body) + node.right
        case Large():
            return node.sign + _limit("_", node.below) + _limit("^", node.above)
    return text(node.in_line())


def text_lines(formula: Math, width: int) -> list[str]:
    lines = wrapped(formula, width, lambda node: len(text(node)))
    return [" " * INDENT * bool(place) + text(line).strip() for place, line in enumerate(lines)]
