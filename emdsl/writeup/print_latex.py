"""The report as a LaTeX document. It is all ASCII, so that pdflatex compiles it whatever the names are."""

from __future__ import annotations

import re
import unicodedata

from emdsl.notation.layout import (
    Block,
    Diagram,
    Document,
    Fenced,
    Formulas,
    Heading,
    Indexed,
    Large,
    Math,
    Name,
    Paragraph,
    Power,
    Ratio,
    Root,
    Row,
    Sign,
    Word,
)
from emdsl.notation.names import GREEK
from emdsl.notation.wrapping import is_tall, wrapped
from emdsl.writeup.diagram import Point, picture_of

WIDTH = 86  # in characters, which a line of 6.5 inches holds with room to spare
PAGE = (440, 600)  # the largest picture, in points
PREAMBLE = r"""\documentclass{article}
\usepackage[margin=1in]{geometry}
% The body needs only these two packages.
\usepackage{amsmath}
\usepackage{tikz}
\allowdisplaybreaks
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.5ex}
"""
_COMMANDS = (
    "∑sum ∫int ∞infty ∂partial ∈in ∼sim ∝propto ←leftarrow →rightarrow ≤le ≥ge ≠ne ×times ⊙odot ⊤top ·cdot ℓell ∗ast "
    "⌊lfloor ⌋rfloor µmu ςvarsigma ϑvartheta ϕphi ϵepsilon εvarepsilon"
)
SYMBOLS = {
    **{letter: f"\\{name} " for name, letter in GREEK.items()},
    **{each[0]: f"\\{each[1:]} " for each in _COMMANDS.split()},
    "−": "-",
    "′": "{}'",
}
TEXT = {
    **{each: "\\" + each for each in "#$%&_{}"},
    **{each: f"{{{each}}}" for each in "[]-"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": "{`}",
    "“": "``",
    "”": "''",
    "–": "--",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc"))
SIGNS = {"": r"\,", " ": r"\ ", "   ": r"\quad ", "{": r"\{", "}": r"\}"}
BRACKETS = {**dict.fromkeys("([{⌊", "l"), **dict.fromkeys(")]}⌋", "r")}


def _character(each: str) -> str:
    if each in TEXT or each.isascii():
        return TEXT.get(each, each)
    if each in SYMBOLS:
        return f"\\ensuremath{{{SYMBOLS[each]}}}"
    base, *marks = list(unicodedata.normalize("NFD", each))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(each):04X}{{]}}"


def escaped(text: str) -> str:
    return "".join(map(_character, text))


def _letters(text: str, italic: bool) -> str:
    stem = text.rstrip("′∗")
    marks = "".join(r"\prime " if mark == "′" else r"\ast " for mark in text[len(stem) :])
    if marks:
        return f"{{{_letters(stem, italic)}^{{{marks}}}}}"
    if numbered := re.fullmatch(r"([^\W\d_])([0-9]+)", text):
        return f"{{{_letters(numbered[1], italic)}_{{{numbered[2]}}}}}"
    if text in SYMBOLS or re.fullmatch(r"−?[0-9./]+", text) or (italic and re.fullmatch("[A-Za-z]", text)):
        return "".join(SYMBOLS.get(each, each) for each in text)
    if re.fullmatch("[A-Za-z0-9]+", text):
        return f"\\{'mathit' if italic else 'mathrm'}{{{text}}}"
    return f"\\{'textit' if italic else 'textup'}{{{escaped(text)}}}"


def _sign(text: str) -> str:
    return SIGNS.get(text) or SYMBOLS.get(text, text)


def _scripts(below: Math | None, above: Math | None) -> str:
    return "".join(f"{mark}{{{latex(each)}}}" for mark, each in (("_", below), ("^", above)) if each is not None)


def latex(node: Math) -> str:
    match node:
        case Name() | Word():
            return _letters(node.text, isinstance(node, Name))
        case Sign() if node.text in BRACKETS:
            return f"\\Big{BRACKETS[node.text]}{_sign(node.text)}"
        case Sign() if node.text.isalpha():
            return f"\\mathbin{{\\mathrm{{{node.text}}}}}"
        case Sign():
            return r"\mid " if node.text == "|" and node.spaced else _sign(node.text)
        case Row():
            return "".join(map(latex, node.items))
        case Indexed():
            return latex(node.base) + _scripts(node.subscript, node.tag)
        case Power():
            return latex(node.base) + _scripts(None, node.exponent)
        case Ratio():
            small = isinstance(node.top, Word) and isinstance(node.bottom, Word)
            return f"\\{'tfrac' if small else 'frac'}{{{latex(node.top)}}}{{{latex(node.bottom)}}}"
        case Root():
            return f"\\sqrt{{{latex(node.body)}}}"
        case Fenced():
            left, right = (r"\biggl", r"\biggr") if is_tall(node.body) else (r"\mathopen", r"\mathclose")
            if not is_tall(node.body) and node.left != "|":
                left = right = ""
            return f"{left}{_sign(node.left)}{latex(node.body)}{right}{_sign(node.right)}"
        case Large():
            return _sign(node.sign) + _scripts(node.below, node.above)
    rows = r" \\ ".join(f"{{{latex(value)}}} & {latex(test)}" for value, test in node.rows())
    return f"\\begin{{cases}}{rows}\\end{{cases}}"


def _prose(block: Paragraph | Heading) -> str:
    return "".join(
        escaped(part).replace("{-}", "-") if isinstance(part, str) else f"${latex(part)}$" for part in block.parts
    )


def _tikz(diagram: Diagram) -> str:
    picture = picture_of(diagram)
    scale = min(1, *[limit / size for limit, size in zip(PAGE, picture.size)])

    def at(point: Point) -> str:
        return f"({point[0] * scale:.1f},{point[1] * scale:.1f})"

    lines = [r"\begin{center}", r"\begin{tikzpicture}[x=1pt, y=-1pt, >=stealth]"]
    for shape in picture.shapes:
        (x, y), (width, height) = shape.centre, shape.size
        style = {"plate": "gray, rounded corners=3pt", "observed": "fill=black!15"}.get(
            shape.kind, f"rounded corners={height * scale / 2:.1f}pt"
        )
        if shape.kind != "label":
            corners = at((x - width / 2, y - height / 2)), at((x + width / 2, y + height / 2))
            lines.append(f"\\draw[{style}] {corners[0]} rectangle {corners[1]};")
        if shape.label:
            lines.append(f"\\node[scale={max(scale, 0.01):.2f}] at {at(shape.centre)} {{${latex(shape.label)}$}};")
    for start, first, second, end in picture.arrows:
        path = "--" if start == second else f".. controls {at(first)} and {at(second)} .."
        lines.append(f"\\draw[->] {at(start)} {path} {at(end)};")
    return "\n".join([*lines, r"\end{tikzpicture}", r"\end{center}"])


def _block(block: Block) -> str:
    if isinstance(block, Formulas):
        lines = [
            ("&\\qquad {}" if place else "&") + latex(line)
            for formula in block.lines
            for place, line in enumerate(wrapped(formula, WIDTH))
        ]
        return "\\begin{align*}\n" + " \\\\\n".join(lines) + "\n\\end{align*}"
    if isinstance(block, Diagram):
        return _tikz(block)
    return f"\n\\subsubsection*{{{_prose(block)}}}" if isinstance(block, Heading) else _prose(block)


def as_latex(document: Document) -> str:
    lines = [PREAMBLE, r"\begin{document}", "", f"\\section*{{{escaped(document.title)}}}"]
    for section in document.sections:
        lines += ["", f"\\subsection*{{{escaped(section.title)}}}"]
        for before, block in zip((None, *section.blocks), section.blocks):
            lines += [""] * (isinstance(before, Paragraph) and isinstance(block, Paragraph)) + [_block(block)]
    return "\n".join([*lines, "", r"\end{document}", ""])
