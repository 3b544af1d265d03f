"""How the model repeats: the rows, the groups that hold them, and which axes of a latent are independent units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from emdsl.algebra.build import ONE, delta, mul, ref, total
from emdsl.algebra.expr import Expr, Index, Symbol
from emdsl.derive.density.translate import first_step, variable_symbol
from emdsl.language import model as tree
from emdsl.language.errors import ModelError
from emdsl.language.trees import uses_in

Loops = tuple[Index, ...]


@dataclass
class Plates:
    order: tuple[str, ...]  # the rows, then each one's parent
    parents: dict[str, Symbol]
    joined: dict[str, set[int]]  # by variable, the loop axes whose elements some term couples
    lagged: dict[str, int]  # by variable, the axis along which its previous step is used
    times: frozenset[str]  # the dimensions along which something is lagged
    sequence: bool  # the rows are steps in time
    sequence_by: str | None
    reach: dict[str, int]  # by variable, the most steps by which it is lagged
    coupled: bool = False  # latents that form no small units may be integrated out together
    indices: dict[tuple[str, int], Index] = field(default_factory=dict)

    def loops(self, loops: Sequence[tree.Loop]) -> Loops:
        """Every loop over a dimension has the same index, so that terms from different blocks line up."""
        dims = [str(loop.index.labels) for loop in loops]
        return tuple(self.index(dim, dims[:place].count(dim)) for place, dim in enumerate(dims))

    def index(self, dim: str, repeat: int = 0) -> Index:
        return self.indices.setdefault((dim, repeat), Index(dim))

    def places(self, loops: Loops) -> dict[Index, Expr]:
        """For each loop, and each group above one, the position that a term with these loops belongs to."""
        found: dict[Index, Expr] = {index: index for index in loops}
        for dim, parent in self.parents.items():
            if self.index(dim) in found:
                found.setdefault(self.index(str(parent.labels)), ref(parent, found[self.index(dim)]))
        return found

    def weight(self, loops: Loops) -> Expr:
        """How many times a term with these loops counts."""
        if not self.order:
            return ONE
        row = self.index(self.order[0])
        weight = ref(Symbol("weight", "weight", (row.dim,), "nonnegative"), row)
        if row in loops:
            return weight
        if self.sequence_by and self.index(self.order[1]) in loops:
            belongs = delta(ref(self.parents[row.dim], row), self.index(self.order[1]))
            return total([row], mul(belongs, ref(first_step(row.dim), row), weight))
        return ONE

    def lift(self, expr: Expr, loops: Loops, unit: Loops) -> Expr:
        """The sum of a term over all that lies under one element of `unit`."""
        places = self.places(loops)
        weight = self.weight(loops) if self.weight(unit) == ONE else ONE
        belongs = [delta(places[index], index) for index in unit]
        return total([index for index in loops if index not in unit], mul(expr, weight, *belongs))


def find_plates(model: tree.Model, nested: bool = True) -> Plates:
    """Unless they are `nested`, groups are no plates: their latents are then whole arrays, which any row may read."""
    edges: dict[str, tree.Use] = {}
    joined: dict[str, set[int]] = {name: set() for name in model.variables}
    lagged: dict[str, int] = {}
    reach: dict[str, int] = {}
    repeats = {statement.name: list(_repeats(statement.loops).values()) for statement in model.statements}
    times: list[str] = []

    def link(use: tree.Use) -> None:
        child = model.variables[use.name].dims[0]
        other = edges.setdefault(child, use)
        if other.name != use.name:
            raise ModelError(
                use.span,
                f"the groups of '{use.name}' and of '{other.name}' are crossed, so the hidden variables do not fall "
                "into independent units",
                f"If each {use.labels} lies within one {other.labels}, say so: input {other.name}[{use.labels}] : "
                f"{other.labels} (or the other way round). Otherwise make one of the two effects a parameter.",
            )

    for statement in model.statements:
        enclosing = _repeats(statement.loops)
        for loop in statement.loops:
            if loop.by:
                labels = model.variables[loop.by].labels
                link(tree.Use(loop.by, (loop.index,), span=loop.index.span, labels=labels))
        for use in uses_in(statement):
            for axis, index in enumerate(use.indices):
                if isinstance(index, tree.Previous):
                    lagged[use.name], reach[use.name] = axis, max(index.steps, reach.get(use.name, 0))
                    times.append(str(index.of.labels))
                elif axis < len(repeats.get(use.name, ())):
                    path = _label_path(model, index, enclosing, repeats[use.name][axis])
                    if path is None or (path and (axis > 0 or not nested)):
                        joined[use.name].add(axis)
                    for step in path if path and axis == 0 and nested else ():
                        link(step)

    order = _rows_and_groups(model, edges)
    parents = {dim: variable_symbol(model.variables[edges[dim].name], "data") for dim in order[:-1]}
    for dim, use in edges.items():
        if dim not in order:
            raise ModelError(use.span, f"'{use.name}' groups {dim}, which does not hold the rows ({order[0]})")
    by = next((loop for statement in model.statements for loop in statement.loops if loop.by), None)
    if by and by.index.labels != order[0]:
        raise ModelError(by.index.span, f"only the rows ({order[0]}) can be cut into sequences with 'by'")
    drawn = (statement for statement in model.statements if isinstance(statement, tree.Draw) and statement.initially)
    times += [str(statement.loops[-1].index.labels) for statement in drawn if statement.loops and not times]
    for dim in order[:-1]:
        if edges[dim].labels in times:
            raise ModelError(
                edges[dim].span, f"the groups of '{edges[dim].name}' are steps, so they are not independent"
            )
    sequence = bool(by) or (bool(order) and order[0] in times)
    return Plates(order, parents, joined, lagged, frozenset(times), sequence, by.by if by else None, reach, not nested)


def _repeats(loops: Sequence[tree.Loop]) -> dict[str, int]:
    """For each loop variable, the number of loops around it that run over the same dimension."""
    dims = [loop.index.labels for loop in loops]
    return {loop.index.name: dims[:place].count(dims[place]) for place, loop in enumerate(loops)}


def _label_path(
    model: tree.Model, index: tree.Node | None, enclosing: dict[str, int], repeat: int = 0
) -> list[tree.Use] | None:
    """The label inputs that lead from a loop variable to `index`; None if it is anything else.

    In `for i in N, j in N`, only `i` lines up with a variable's own loop over N, while `j` reaches all its elements.
    """
    if isinstance(index, tree.LoopIndex):
        return [] if enclosing.get(index.name) == repeat else None
    if isinstance(index, tree.Use) and model.variables[index.name].role == "input" and len(index.indices) == 1:
        path = _label_path(model, index.indices[0], enclosing)
        return None if path is None else [*path, index]
    return None


def _rows_and_groups(model: tree.Model, edges: dict[str, tree.Use]) -> tuple[str, ...]:
    def outwards(dim: str) -> list[str]:
        path = [dim]
        while path[-1] in edges:
            if edges[path[-1]].labels in path:
                raise ModelError(edges[path[-1]].span, f"'{edges[path[-1]].name}' makes {dim} a group of itself")
            path.append(str(edges[path[-1]].labels))
        return path

    observed = [s for s in model.statements if isinstance(s, tree.Between) or model.variables[s.name].role != "latent"]
    starts = [str(statement.loops[0].index.labels) for statement in observed if statement.loops]
    if not starts:
        return ()
    paths = [tuple(path) for path in map(outwards, [starts[0], *edges]) if starts[0] in path]
    return max(paths, key=len)
