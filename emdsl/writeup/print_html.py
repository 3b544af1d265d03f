"""The report as one HTML page, in MathML and SVG, with no script and nothing to fetch."""

from __future__ import annotations

import re
from html import escape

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
    Power,
    Ratio,
    Root,
    Row,
    Sign,
    Word,
)
from emdsl.notation.text import text
from emdsl.notation.wrapping import is_tall, wrapped
from emdsl.writeup.diagram import picture_of

WIDTH = 84
PIXELS = 1.6  # for each point of a picture
SPACES = {"": "0.17em", " ": "0.33em", "   ": "1.2em"}
STYLE = """
.derivation { max-width: 54rem; margin: 0 auto; font: 1.05rem/1.5 Georgia, serif; }
.derivation h2 { margin-top: 2rem; font-size: 1.3rem; border-bottom: 1px solid #8886; }
.derivation h3 { margin: 1.6rem 0 0.3rem; font-size: 1.05rem; }
.derivation math { font-family: "Latin Modern Math", "STIX Two Math", "Cambria Math", math; font-size: 1.08em; }
.derivation .formula { padding: 0.3rem 0 0.3rem 1.5rem; overflow: auto hidden; }
.derivation .formula div { padding: 0.15rem 0; }
.derivation .formula div + div { padding-left: 2.5rem; }
.derivation mtd { text-align: left; text-align: -webkit-left; padding: 0.1em 0.4em; }
.derivation svg { display: block; margin: 1rem auto; max-width: 100%; height: auto; }
"""


def _tag(name: str, *children: Math | None) -> str:
    return f"<{name}>{''.join(mathml(child) for child in children if child is not None)}</{name}>"


def _scripted(base: Math, below: Math | None, above: Math | None, names: str = "msub msup msubsup") -> str:
    choice = (below is not None) + 2 * (above is not None)
    return _tag(["mrow", *names.split()][choice], base, below, above)


def _letters(node: Name | Word) -> str:
    stem, italic = node.text.rstrip("′∗"), isinstance(node, Name)
    if stem and stem != node.text:
        return _tag("mrow", type(node)(stem), Sign(node.text[len(stem) :], False))
    if italic and (numbered := re.fullmatch(r"([^\W\d_])([0-9]+)", stem)):
        return _tag("msub", Name(numbered[1]), Word(numbered[2]))
    if italic:
        return f"<mi>{escape(stem)}</mi>"
    return f"<mn>{stem}</mn>" if re.fullmatch("[0-9.]+", stem) else f"<mtext>{escape(node.text)}</mtext>"


def mathml(node: Math) -> str:
    match node:
        case Name() | Word():
            return _letters(node)
        case Sign() if node.text in SPACES:
            return f"<mspace width='{SPACES[node.text]}'></mspace>"
        case Sign() if node.text in "∑∫":
            return f"<mo>{node.text}</mo>"
        case Sign() if node.text in "()[]{}":  # one of a pair that a line break has parted
            return f"<mo lspace='0' rspace='0' stretchy='false' mathsize='160%'>{node.text}</mo>"
        case Sign():
            space = "0.25em" if node.spaced else "0"
            return f"<mo lspace='{space}' rspace='{space}' stretchy='false'>{escape(node.text)}</mo>"
        case Row():
            return _tag("mrow", *node.items)
        case Indexed():
            return _scripted(node.base, node.subscript, node.tag)
        case Power():
            if isinstance(node.base, Indexed) and node.base.tag is None:
                return _scripted(node.base.base, node.base.subscript, node.exponent)
            return _scripted(node.base, None, node.exponent)
        case Ratio():
            return _tag("mfrac", node.top, node.bottom)
        case Root():
            return _tag("msqrt", node.body)
        case Fenced():
            stretchy = f"lspace='0' rspace='0' stretchy='{str(is_tall(node.body)).lower()}'"
            return f"<mrow><mo {stretchy}>{node.left}</mo>{mathml(node.body)}<mo {stretchy}>{node.right}</mo></mrow>"
        case Large():
            names = "munder mover munderover" if node.sign == "∑" else "msub msup msubsup"
            return _scripted(Sign(node.sign), node.below, node.above, names)
    rows = "".join(f"<mtr>{_tag('mtd', value)}{_tag('mtd', test)}</mtr>" for value, test in node.rows())
    return f"<mrow><mo>{{</mo><mtable>{rows}</mtable></mrow>"


def _svg_text(node: Math) -> str:
    if isinstance(node, Row):
        return "".join(map(_svg_text, node.items))
    if isinstance(node, Indexed) and node.subscript:
        return f"{_svg_text(node.base)}<tspan dy='2.5' font-size='7.5'>{_svg_text(node.subscript)}</tspan>"
    return f"<tspan font-style='italic'>{escape(node.text)}</tspan>" if isinstance(node, Name) else escape(text(node))


def _svg(diagram: Diagram) -> str:
    picture = picture_of(diagram)
    width, height = picture.size
    parts = [
        f"<svg role='img' aria-label='Diagram of the model' viewBox='0 0 {width:.0f} {height:.0f}' "
        f"width='{width * PIXELS:.0f}' font-size='10' text-anchor='middle' fill='currentColor' stroke-width='0.7'>",
        "<marker id='derivation-arrow' viewBox='0 0 8 6' refX='8' refY='3' markerWidth='8' markerHeight='6' "
        "orient='auto'><path d='M0 0L8 3L0 6z'/></marker>",
    ]
    for shape in picture.shapes:
        (x, y), (width, height) = shape.centre, shape.size
        if shape.kind != "label":
            style = {"plate": "rx='3' fill='none' opacity='0.5'", "observed": "fill='#8884'"}.get(
                shape.kind, f"rx='{height / 2}' fill='none'"
            )
            parts.append(
                f"<rect x='{x - width / 2:.1f}' y='{y - height / 2:.1f}' width='{width:.1f}' height='{height:.1f}' "
                f"stroke='currentColor' {style}/>"
            )
        if shape.label:
            parts.append(f"<text x='{x:.1f}' y='{y + 3:.1f}'>{_svg_text(shape.label)}</text>")
    for arrow in picture.arrows:
        start, *rest = (f"{x:.1f} {y:.1f}" for x, y in arrow)
        parts.append(
            f"<path d='M{start}C{' '.join(rest)}' fill='none' stroke='currentColor' "
            "marker-end='url(#derivation-arrow)'/>"
        )
    return "\n".join([*parts, "</svg>"])


def _block(block: Block) -> str:
    if isinstance(block, Formulas):
        return "\n".join(
            "<div class='formula'>"
            + "".join(f"<div><math displaystyle='true'>{mathml(line)}</math></div>" for line in wrapped(formula, WIDTH))
            + "</div>"
            for formula in block.lines
        )
    if isinstance(block, Diagram):
        return _svg(block)
    name = "h3" if isinstance(block, Heading) else "p"
    parts = [escape(part) if isinstance(part, str) else _tag("math", part) for part in block.parts]
    return f"<{name}>{''.join(parts)}</{name}>"


def html_sections(document: Document) -> str:
    """For a page whose style holds `STYLE`, inside an element of the class `derivation`."""
    return "\n".join(
        "\n".join([f"<section>\n<h2>{escape(section.title)}</h2>", *map(_block, section.blocks), "</section>"])
        for section in document.sections
    )


def as_html(document: Document) -> str:
    title = escape(document.title)
    return (
        "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
        "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
        f"<title>{title}</title>\n<style>{STYLE}</style>\n</head>\n<body>\n"
        f"<main class='derivation'>\n<h1>{title}</h1>\n{html_sections(document)}\n</main>\n</body>\n</html>\n"
    )
