"""The ways in which a model falls into problems that can be searched apart."""

from __future__ import annotations

from collections.abc import Mapping

from emdsl.language import model as tree
from emdsl.language.trees import nodes_in, uses_in
from emdsl.runtime.base.spec import Units


def is_separable(model: tree.Model, dim: str, units: Mapping[str, Units]) -> bool:
    """Whether each term holds one label of a dimension, and the parameters that may have several optima all have it."""
    variables, nodes = model.variables, list(nodes_in(model.statements, model.priors))
    states = {v.labels for v in variables.values() if v.role == "latent" and v.labels}
    params = [v for v in variables.values() if v.role == "param"]
    rugged = [v for v in params if units.get(v.name, Units()).is_scanned or states & {*v.dims}]
    rugged = [v for v in rugged if v.domain != "simplex" or len(v.dims) > 1] or params * bool(states)
    if not rugged or not all(v.dims.count(dim) == 1 for v in rugged):
        return False
    if any(dim in (rule.dim, rule.other) for rule in model.size_rules) or any(dim in node.shape for node in nodes):
        return False
    if any(isinstance(node, tree.Total) and node.index.labels == dim for node in nodes):
        return False
    labels = [node for node in nodes if node.labels == dim]
    if all(isinstance(node, tree.LoopIndex) for node in labels):
        return all(any(loop.index.labels == dim for loop in each.loops) for each in model.statements if states)
    names = {
        node.name if isinstance(node, tree.Use) else None for node in labels if not isinstance(node, tree.LoopIndex)
    }
    return len(names) == 1 and all(name and variables[name].role == "input" for name in names)


def connected_parts(model: tree.Model) -> dict[str, int]:
    """Numbers the connected components of the graph in which a statement links its parameters and latents."""
    groups = [{name} for name, variable in model.variables.items() if variable.role in ("param", "latent")]
    for statement in (*model.statements, *model.priors):
        names = {use.name for use in uses_in(statement)} | {getattr(statement, "name", "")}
        linked = [group for group in groups if group & names]
        groups = [group for group in groups if not group & names] + [set().union(*linked)]
    groups = [group for group in groups if any(model.variables[name].role == "param" for name in group)]
    return {name: number for number, group in enumerate(groups) for name in group}
