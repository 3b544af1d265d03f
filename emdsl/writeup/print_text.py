"""The report as Unicode text."""

from __future__ import annotations

import textwrap

from emdsl.notation.layout import (
    Block,
    Diagram,
    Document,
    Formulas,
    Heading,
    Paragraph,
)
from emdsl.notation.text import text, text_lines
from emdsl.writeup.diagram import plate_changes

WIDTH = 100


def prose(block: Paragraph | Heading) -> str:
    return "".join(part if isinstance(part, str) else text(part) for part in block.parts)


def drawing(diagram: Diagram) -> list[str]:
    """A line for each statement. Each variable's arrow runs down a lane of its own, and joins those of its children."""
    vertices = diagram.vertices
    sources = [text(vertex.parameters) + " " if vertex.parameters else "" for vertex in vertices]
    margin, depth = max(map(len, sources)) + 2, max(len(vertex.plates) for vertex in vertices)
    start = margin + 2 * depth + 3
    lanes = [start + 1 + 6 * place for place in range(len(vertices))]
    last_use = {parent: place for place, vertex in enumerate(vertices) for parent in vertex.parents}

    def passing(place: int) -> list[str]:
        cells = [" "] * (lanes[-1] + 1)
        for parent, last in last_use.items():
            if parent < place <= last:
                cells[lanes[parent]] = "│"
        return cells

    lines: list[tuple[str, int, str]] = []  # the text, how many plates lie around it, and the edge that it draws
    changes = plate_changes(diagram)
    for place, vertex in enumerate(vertices):
        closed, kept = changes[place]
        lines += [("".join(passing(place)), level, "╚") for level in closed]
        for level in range(kept, len(vertex.plates)):
            lines.append(("".join(passing(place)), level, "╔" + text(vertex.plates[level])))
        cells, joins = passing(place)[: lanes[place] - 1], [lanes[parent] for parent in vertex.parents]
        begin = len(sources[place]) if sources[place] else min(joins, default=len(cells))
        cells[begin:] = ["─" if cell == " " else cell for cell in cells[begin:]]
        for parent in vertex.parents:
            cells[lanes[parent]] = ["└├", "┴┼"][lanes[parent] > begin][last_use[parent] > place]
        cells[: len(sources[place])] = sources[place]
        if begin < len(cells):
            cells[-2:] = "▶ "
        body = ("⟦{}⟧" if vertex.observed else "({})").format(text(vertex.label))
        body += f" ↺ {text(vertex.lag)}" if vertex.lag else ""
        body += f" ◀── {text(vertex.inputs)}" if vertex.inputs else ""
        lines.append(("".join(cells) + body, len(vertex.plates), ""))
        if place + 1 < len(vertices) and changes[place + 1] == ([], len(vertices[place + 1].plates)):
            lines.append(("".join(passing(place + 1)), len(vertex.plates), ""))
    lines += [("", level, "╚") for level in changes[-1][0]]
    right = max(max(len(line.rstrip()), start + 6 * len(vertices) + len(edge)) for line, _, edge in lines) + 2 * depth
    return [_in_plates(line.rstrip(), around, edge, margin, right) for line, around, edge in lines]


def _in_plates(line: str, around: int, edge: str, left: int, right: int) -> str:
    cells = list(line.ljust(right + 1))
    for level in range(around):
        cells[left + 2 * level] = "╫" if cells[left + 2 * level] == "─" else "║"
        cells[right - 2 * level] = "║"
    if edge:
        left, right = left + 2 * around, right - 2 * around
        cells[left:right] = ["╪" if cell == "│" else "═" for cell in cells[left:right]]
        cells[left], cells[right] = edge[0], "╗" if edge[0] == "╔" else "╝"
        if title := edge[1:]:
            cells[right - len(title) - 3 : right - 1] = f" {title} "
    return "".join(cells).rstrip()


def _block(block: Block) -> list[str]:
    if isinstance(block, Formulas):
        return ["    " + line for formula in block.lines for line in text_lines(formula, WIDTH - 4)]
    if isinstance(block, Diagram):
        return ["    " + line for line in drawing(block)]
    if isinstance(block, Heading):
        return ["▸ " + prose(block)]
    return textwrap.wrap(prose(block), WIDTH, break_on_hyphens=False)


def as_text(document: Document) -> str:
    parts = [[document.title, "═" * len(document.title)]]
    for count, section in enumerate(document.sections, 1):
        title = f"{count}. {section.title}"
        parts += [["", title, "─" * len(title)], *map(_block, section.blocks)]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"
