"""`given CONDITION`: the units that were never recorded, as further variables of the model.

Each recorded unit stands for (1 - P) / P unrecorded ones on average, where P is the probability of the condition
(Dempster, Laird and Rubin, 1977, section 4.2). A copy of the unit, of which it is known only that the condition fails,
gives both 1 - P and their share of Q, so closed updates stay closed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import TypeVar

from emdsl.language import model as tree
from emdsl.language.constants import constant
from emdsl.language.errors import ModelError
from emdsl.language.references import fresh_name
from emdsl.language.trees import longest_lag, map_children, uses_in

Part = TypeVar("Part")


def _changed(part: Part, change: Callable[[tree.Node], tree.Node]) -> Part:
    """A statement or a distribution, with `change` applied to each of its expressions."""
    if isinstance(part, tree.Node):
        return change(part)  # type: ignore[return-value]
    if isinstance(part, tuple):
        return tuple(_changed(each, change) for each in part)  # type: ignore[return-value]
    if isinstance(part, tree.Draw | tree.Equals | tree.Named | tree.Either | tree.Truncated):
        return dataclasses.replace(part, **{name: _changed(value, change) for name, value in vars(part).items()})
    return part


def _summed(model: tree.Model, node: tree.Node, over: frozenset[str]) -> set[str] | None:
    """The counts that are all 0 just where `node` is, if it is a sum of whole counts over the loops `over`."""
    match node:
        case tree.LabelValue():
            return _summed(model, node.of, over)
        case tree.Total():
            return _summed(model, node.body, over | {node.index.name})
        case tree.Operation(operator="+" | "max" | "or"):
            parts = [_summed(model, operand, over) for operand in node.operands]
            return None if None in parts else set().union(*filter(None, parts))
        case tree.Operation(operator=">" | ">=" | "!=" | "==", operands=(left, right)):
            zero = right.value if isinstance(right, tree.Label) else constant(right)
            is_one = node.operator == "==" and zero == 1 and left.labels == "#2"
            return (
                _summed(model, left, over)
                if is_one or (node.operator != "==" and zero == (node.operator == ">="))
                else None
            )
        case tree.Use():
            variable = model.variables[node.name]
            names = [index.name for index in node.indices if isinstance(index, tree.LoopIndex) and index.name in over]
            whole = len(set(names)) == len(variable.dims)
            return (
                {node.name}
                if whole and variable.role == "observed" and variable.support in ("count", "binary")
                else None
            )
    return None


def counts_in_condition(model: tree.Model) -> set[str]:
    """The observations of which the condition says just that not all their cells are 0; or none."""
    assert model.given
    found = _summed(model, model.given.condition, frozenset(loop.index.name for loop in model.given.loops)) or set()
    return found if found <= {each.name for each in model.statements if isinstance(each, tree.Draw)} else set()


def unit_variables(model: tree.Model) -> dict[str, tree.Draw | tree.Equals]:
    """Those that belong to one unit. A variable that is carried on to other units does not."""
    assert model.given
    dims = [loop.index.labels for loop in model.given.loops]
    carried = {
        use.name
        for use in uses_in(model.statements)
        if any(isinstance(index, tree.Previous) for index in use.indices[: len(dims)])
    }
    return {
        each.name: each
        for each in model.statements
        if not isinstance(each, tree.Between)
        and [loop.index.labels for loop in each.loops[: len(dims)]] == dims
        and each.name not in carried
    }


def ancestors_of_condition(model: tree.Model, among: Collection[str] | None = None) -> list[str]:
    """The variables on which the condition depends, directly or through others that are `among` these."""
    assert model.given
    statements = {each.name: each for each in model.statements if not isinstance(each, tree.Between)}
    among = statements if among is None else among
    found = [use.name for use in uses_in(model.given.condition) if use.name in among]
    for name in found:
        found += [use.name for use in uses_in(statements[name]) if use.name in among and use.name not in found]
    return [name for name in among if name in found]


def _require_own(model: tree.Model, given: tree.Given, own: Collection[str]) -> None:
    loops = tuple(loop.index for loop in given.loops)
    for use in uses_in(given.condition):
        is_drawn = model.variables[use.name].role in ("latent", "observed")
        if is_drawn and (use.name not in own or use.indices[: len(loops)] != loops):
            hint = "It can use the observations of its own loop, but not those that later steps depend on."
            raise ModelError(
                use.span, f"'{use.name}' does not belong to this unit alone, so 'given' cannot use it", hint
            )


def with_unseen_units(model: tree.Model) -> tree.Model:
    """The model with a copy of each variable that the condition depends on. Those that are known are consts."""
    if model.given is None:
        return model
    own, given, zeros = unit_variables(model), model.given, counts_in_condition(model)
    _require_own(model, given, own)
    copies = {name: fresh_name(f"{name}_unseen", model.variables) for name in ancestors_of_condition(model, own)}

    def copied(node: tree.Node) -> tree.Node:
        node = map_children(node, copied)
        if not (isinstance(node, tree.Use) and node.name in copies):
            return node
        if isinstance(statement := own[node.name], tree.Draw):
            return dataclasses.replace(node, name=copies[node.name])
        indices = {loop.index.name: index for loop, index in zip(statement.loops, node.indices) if index}
        if longest_lag(node) or len(indices) < len(node.indices):
            raise ModelError(node.span, f"'given' depends on '{node.name}', which must then be read element by element")
        return _with_indices(copied(statement.value), indices)

    variables = dict(model.variables)
    statements: list[tree.Draw | tree.Equals | tree.Between] = list(model.statements)
    for name, copy in copies.items():
        if isinstance(own[name], tree.Draw):
            variables[copy] = dataclasses.replace(
                variables[name], name=copy, role="const" if name in zeros else "latent"
            )
            statements.append(dataclasses.replace(_changed(own[name], copied), name=copy))

    def observe(stem: str, condition: tree.Node, value: float) -> str:
        name, dims = fresh_name(stem, variables), tuple(str(loop.index.labels) for loop in given.loops)
        variables[name] = tree.Variable(name, "const", dims, given.span, support="binary", value=value)
        bounds = (place for place, each in enumerate(statements) if isinstance(each, tree.Between) and value)
        # Bounds narrow what an observed function allows, so it comes before them.
        statements.insert(next(bounds, len(statements)), tree.Equals(name, given.loops, condition, given.span))
        return name

    unseen = [copy for copy in copies.values() if copy in variables]
    if not zeros:
        unseen.append(observe("recorded_unseen", copied(given.condition), 0))
    if any(model.variables[use.name].role == "latent" for use in uses_in(given.condition)):
        observe("recorded", given.condition, 1)
    return dataclasses.replace(model, variables=variables, statements=tuple(statements), unseen=frozenset(unseen))


def _with_indices(node: tree.Node, indices: dict[str, tree.Node]) -> tree.Node:
    if isinstance(node, tree.LoopIndex):
        return indices.get(node.name, node)
    return map_children(node, lambda child: _with_indices(child, indices))
