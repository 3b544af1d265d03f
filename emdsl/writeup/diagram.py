"""The θ → X → Y diagram: what depends on what, and where each part goes in a picture."""

from __future__ import annotations

from dataclasses import dataclass, field

from emdsl.language import model as tree
from emdsl.language.trees import longest_lag, uses_in
from emdsl.notation.layout import Diagram, Math, Name, Vertex, Word, commas, minus, phrase, printable, related
from emdsl.notation.names import Names
from emdsl.notation.wrapping import typeset_width

Point = tuple[float, float]  # in points, from the top left
CHARACTER, HEIGHT, ROW, PADDING, CAPTION = 5.4, 22, 36, 8, 14


def loop_range(loop: tree.Loop) -> Math:
    span = related("∈", Name(printable(loop.index.name)), Name(printable(str(loop.index.labels))))
    return phrase(span, Word("by"), Name(printable(loop.by))) if loop.by else span


def diagram_of(names: Names) -> Diagram:
    model, vertices = names.model, []
    places: dict[str, int] = {}
    for statement in model.statements:
        used = {use.name for use in uses_in(statement)}
        at = [Name(printable(loop.index.name)) for loop in statement.loops]
        label = names.element(statement.name, at)
        if isinstance(statement, tree.Between):
            label = phrase(Word("bounds on"), label)
            used.add(statement.name)
        roles = {
            role: [names.variable(name) for name, each in model.variables.items() if name in used and each.role == role]
            for role in ("param", "input")
        }
        lag = longest_lag(statement)
        on_itself = statement.name in used and statement.name not in places
        vertices.append(
            Vertex(
                label,
                isinstance(statement, tree.Between) or model.variables[statement.name].role == "observed",
                tuple(map(loop_range, statement.loops)),
                commas(roles["param"]) if roles["param"] else None,
                commas(roles["input"]) if roles["input"] else None,
                tuple(place for name, place in places.items() if name in used),
                minus(Name(printable(lag.of.name)), Word(str(lag.steps))) if lag and on_itself else None,
            )
        )
        places.setdefault(statement.name, len(vertices) - 1)
    return Diagram(tuple(vertices))


def plate_changes(diagram: Diagram) -> list[tuple[list[int], int]]:
    """Before each vertex and after the last: the levels of the plates that end there, and how many go on."""
    nests = [(), *[vertex.plates for vertex in diagram.vertices], ()]
    changes = []
    for before, after in zip(nests, nests[1:]):
        kept = max(count for count in range(min(len(before), len(after)) + 1) if before[:count] == after[:count])
        changes.append((list(reversed(range(kept, len(before)))), kept))
    return changes


@dataclass(frozen=True)
class Shape:
    """A box of the `kind` plate, latent or observed, or a bare label."""

    kind: str
    centre: Point
    size: Point
    label: Math | None = None


@dataclass
class Picture:
    shapes: list[Shape] = field(default_factory=list)
    arrows: list[tuple[Point, Point, Point, Point]] = field(default_factory=list)  # cubic curves
    size: Point = (0, 0)

    def write(self, label: Math, left: float, y: float) -> None:
        self.shapes.append(Shape("label", (left + _width(label) / 2, y), (_width(label), HEIGHT), label))

    def point(self, start: float, end: float, y: float) -> None:
        self.arrows.append(((start, y), (start, y), (start, y), (end, y)))


def _width(label: Math | None) -> float:
    return CHARACTER * typeset_width(label)


def picture_of(diagram: Diagram) -> Picture:
    """A staircase, with parameters to the left of each variable and inputs to its right."""
    picture, vertices = Picture(), diagram.vertices
    margin = max(_width(vertex.parameters) for vertex in vertices) + 22
    depth = max(len(vertex.plates) for vertex in vertices)
    x, y, right = margin + PADDING * depth + 12, 2.0, 0.0
    boxes: list[Shape] = []
    tops: list[tuple[float, Math]] = []
    plates: list[tuple[int, float, float, Math]] = []
    for place, (closed, kept) in enumerate(plate_changes(diagram)):
        for level in closed:
            top, caption = tops.pop()
            plates.append((level, top, y + CAPTION - 4, caption))
            y += CAPTION + 2
        if place == len(vertices):
            break
        vertex = vertices[place]
        for caption in vertex.plates[kept:]:
            tops.append((y, caption))
            y += 3
        width, middle = max(_width(vertex.label) + 14, HEIGHT + 6), y + ROW / 2
        x = max(x + width / 2 if not boxes else x, margin + PADDING * depth + 12 + width / 2)
        box = Shape("observed" if vertex.observed else "latent", (x, middle), (width, HEIGHT), vertex.label)
        if vertex.parameters:
            picture.write(vertex.parameters, margin - 20 - _width(vertex.parameters), middle)
            picture.point(margin - 14, x - width / 2, middle)
        if vertex.inputs:
            picture.write(vertex.inputs, x + width / 2 + 30, middle)
            picture.point(x + width / 2 + 26, x + width / 2, middle)
        for parent in (boxes[parent] for parent in vertex.parents):
            start = (parent.centre[0] + parent.size[0] / 2 - 4, parent.centre[1] + 7)
            picture.arrows.append((start, (x - 6, start[1] + 6), (x, start[1] + 6), (x, middle - HEIGHT / 2)))
        if vertex.lag:
            low = middle + HEIGHT / 2
            picture.arrows.append(((x + 4, low), (x + 12, low + 18), (x - 12, low + 18), (x - 4, low)))
            picture.write(vertex.lag, x + 9, low + 12)
            y += 12
        boxes.append(box)
        right = max(right, x + width / 2 + (34 + _width(vertex.inputs) if vertex.inputs else 10))
        x, y = x + width / 2 + 44, y + ROW
    right = max([right, *[margin + _width(caption) + PADDING * depth for *_, caption in plates]]) + PADDING * depth
    for level, top, bottom, caption in plates:
        left, edge = margin + PADDING * level, right - PADDING * level
        picture.shapes.append(Shape("plate", ((left + edge) / 2, (top + bottom) / 2), (edge - left, bottom - top)))
        picture.write(caption, edge - 4 - _width(caption), bottom - 8)
    picture.shapes += boxes
    picture.size = (right + 2, y + 2)
    return picture
