"""What the runtime must know of a model that is not in its functions: the fields of `Spec`."""

from __future__ import annotations

import math

from emdsl.algebra.build import neg
from emdsl.algebra.calculus import degree
from emdsl.algebra.expr import Expr, Ref, Symbol, is_apply, symbol_of, terms_of
from emdsl.codegen.spec.dimensional import parameter_units
from emdsl.codegen.spec.separability import connected_parts, is_separable
from emdsl.derive.derivation import Derivation
from emdsl.derive.linear import linear_parameters
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.concavity import has_one_maximum
from emdsl.language import model as tree
from emdsl.language.constants import constant
from emdsl.language.trees import named_parts, nodes_in, uses_in
from emdsl.runtime.base.spec import Column, Dim, Latent, Parameter


def is_divisible(derivation: Derivation) -> bool:
    """Whether the log-likelihood is a sum over units, with no parameter that belongs to one of them."""
    plates, model = derivation.plates, derivation.model
    if not plates.order or any(
        dim in plates.order for v in model.variables.values() if v.role == "param" for dim in v.dims
    ):
        return False
    joint = derivation.general.joint
    loops = [term.loops for term in joint.terms] + [latent.unit for latent in joint.hidden.values()]
    inner_rows = any(dim in plates.order for v in model.variables.values() for dim in v.dims[1:])
    across = any(
        isinstance(node, tree.Total | tree.Label)
        and (node.index.labels if isinstance(node, tree.Total) else node.labels) in plates.order
        for node in nodes_in(model.statements)
    )
    sliced = any(
        use.indices[:1] == (None,) and model.variables[use.name].dims[0] in plates.order
        for use in uses_in(model.statements)
    )
    in_prior = any(dim in plates.order for use in uses_in(model.priors) for dim in model.variables[use.name].dims)
    return not (inner_rows or across or sliced or in_prior) and all(
        any(index.dim in plates.order for index in each) for each in loops
    )


def _numeric(nodes: list[tree.Node]) -> set[str | None]:
    values = {node.of.labels for node in nodes if isinstance(node, tree.LabelValue)}
    return values | {node.labels for node in nodes if isinstance(node, tree.LabelOf)}


def dims(derivation: Derivation) -> list[Dim]:
    model = derivation.model
    nodes, reported = list(nodes_in((model.statements, model.priors))), list(nodes_in(model.derived))
    numeric, units = _numeric(nodes + reported), parameter_units(model)
    mentioned: dict[str | None, list[tree.LabelText]] = {}
    for node in nodes + reported:
        if isinstance(node, tree.Label):
            mentioned.setdefault(node.labels, []).append(node.value)
    # Anything in the density that tells one label from another makes their order matter.
    special = _numeric(nodes) | {node.labels for node in nodes if isinstance(node, tree.Label)}
    lists = [n for n in nodes if isinstance(n, tree.ListOf) and (len(n.shape) > 1 or len(set(n.items)) > 1)]
    special |= {dim for node in lists for dim in node.shape}
    special |= {dim for rule in model.size_rules for dim in (rule.dim, rule.other)}
    special |= {v.dims[-1] for v in model.variables.values() if v.role == "param" and v.domain == "ordered"}
    special |= {dim for v in model.variables.values() if v.role in ("input", "observed") for dim in (*v.dims, v.labels)}
    hidden = {variable.labels for variable in model.variables.values() if variable.role == "latent"}
    return [
        Dim(
            name,
            dim.labels,
            dim.settable,
            name in numeric,
            tuple(dict.fromkeys(mentioned.get(name, ()))),
            name in hidden - special and name[0] != "#",
            dim.ordered,
            name not in hidden and is_separable(model, name, units),
        )
        for name, dim in model.dimensions.items()
    ]


def _is_angle(derivation: Derivation, name: str) -> bool:
    def periodic(node: Expr) -> bool:
        if not any(symbol.name == name and symbol.role == "old" for symbol in node.sources):
            return True
        if is_apply(node, "sin", "cos"):
            own = [term for term in terms_of(node.args[0]) if not periodic(term)]
            return all(symbol_of(term) or symbol_of(neg(term)) for term in own)
        return not isinstance(node, Ref) and all(map(periodic, node.args))

    joint = derivation.complete.joint
    return derivation.model.variables[name].domain == "real" and all(
        periodic(t.expr) for t in joint.terms + joint.priors
    )


def parameters(derivation: Derivation) -> list[Parameter]:
    model = derivation.model
    units, parts = parameter_units(model), connected_parts(model)
    linear = linear_parameters(derivation.general.joint)
    return [
        Parameter(
            name,
            variable.dims,
            variable.domain,
            variable.bounds,
            "numeric" if name in derivation.complete.m_step.numeric else "closed",
            _is_angle(derivation, name),
            tuple((fix.indices, fix.values) for fix in model.fixes if fix.name == name),
            variable.domain == "covariance" and _shapes_only_latents(derivation, name),
            units.get(name),
            name in linear,
            parts[name],
        )
        for name, variable in model.variables.items()
        if variable.role == "param"
    ]


def _shapes_only_latents(derivation: Derivation, name: str) -> bool:
    model = derivation.model
    users = [each for each in model.statements if any(use.name == name for use in uses_in(each))]
    hidden = [derivation.complete.joint.hidden.get(each.name) for each in users]
    return all(latent and not latent.restricted for latent in hidden)


def _bounds_in(part: object) -> list[tree.Node]:
    """The inputs that stand as a bound, or as one branch of a bound."""
    if isinstance(part, tree.Between | tree.Truncated):
        return [*_branches(part.low), *_branches(part.high), *_bounds_in(getattr(part, "inner", None))]
    if isinstance(part, tree.Draw):
        return _bounds_in(part.distribution) + _bounds_in(part.initially)
    return _bounds_in(part.then) + _bounds_in(part.otherwise) if isinstance(part, tree.Either) else []


def _branches(bound: tree.Node) -> list[tree.Node]:
    if isinstance(bound, tree.Choice):
        return _branches(bound.then) + _branches(bound.otherwise)
    if isinstance(bound, tree.Operation) and bound.operator in ("+", "-", "*", "/", "neg", "log", "exp"):
        return [leaf for operand in bound.operands for leaf in _branches(operand)]
    return [bound]


def _is_local(use: tree.Use, statement: tree.Draw | tree.Equals | tree.Between, model: tree.Model) -> bool:
    loops = tuple(loop.index for loop in statement.loops)
    by_cell = model.variables[use.name].dims == model.variables[statement.name].dims
    return use.indices == loops if by_cell else bool(loops) and use.indices[:1] == loops[:1]


def columns(derivation: Derivation) -> list[Column]:
    model, joint = derivation.model, derivation.general.joint
    bounds = {id(node) for statement in model.statements for node in _bounds_in(statement)}
    structural = {parent.name for parent in derivation.plates.parents.values()}
    found = []
    for name, variable in model.variables.items():
        if variable.role not in ("input", "observed"):
            continue
        uses = [(statement, use) for statement in model.statements for use in uses_in(statement) if use.name == name]
        users = tuple(dict.fromkeys(statement.name for statement, _ in uses))
        lagged = any(isinstance(index, tree.Previous) for _, use in uses for index in use.indices)
        drops_out = all(model.variables[user].role == "observed" and user not in joint.parents for user in users)
        # The data are checked row by row, or cell by cell where the input has the shape of its observation.
        drops_out = drops_out and all(_is_local(use, statement, model) for statement, use in uses)
        is_input = variable.role == "input"
        conditions = any(use.name == name for use in uses_in(model.given))
        if (
            is_input
            and not (uses or conditions)
            and name not in structural
            and not any(use.name == name for use in uses_in(model.priors))
        ):
            continue
        found.append(
            Column(
                name,
                variable.dims,
                not is_input,
                variable.support,
                variable.labels,
                only_bound=is_input
                and bool(uses)
                and not (variable.labels or conditions)
                and all(id(use) in bounds for _, use in uses),
                used_by=users
                if is_input and drops_out and not (lagged or conditions) and name not in structural
                else (),
                gaps_refused=joint.refused.get(name, ""),
                all_or_nothing=joint.is_all_or_nothing(name),
                formula=variable.formula,
            )
        )
    return found


def intervals(derivation: Derivation) -> list[tuple[str, ...]]:
    optional = {column.name for column in columns(derivation) if column.only_bound}

    def bounds(statement: tree.Between) -> tuple[str, ...]:
        ends = [end for end in (statement.low, statement.high) if abs(constant(end) or 0) != math.inf]
        names = [[use.name for use in uses_in(end) if use.name in optional] for end in ends]
        return tuple(dict.fromkeys(name for each in names for name in each)) if all(names) else ()

    return [bounds(each) for each in derivation.model.statements if isinstance(each, tree.Between)]


def has_outcomes_in_inputs(model: tree.Model) -> bool:
    laws = [part for each in model.statements if isinstance(each, tree.Draw) for part in named_parts(each.distribution)]
    timed = any(law.name == "Jump" and len(law.arguments) > 3 for law in laws)
    return timed or any(isinstance(each, tree.Between) for each in model.statements)


def _slopes(model: tree.Model, name: str) -> tuple[str, ...]:
    latent, found = model.variables[name], set()
    others = tuple(each for each in model.statements if each.name != name)
    for node in nodes_in(others) if latent.role == "latent" and latent.support == "real" else ():
        if isinstance(node, tree.Operation) and node.operator in ("*", "@"):
            sides = [{use.name for use in uses_in(operand)} for operand in node.operands]
            found |= {each for side in sides if name not in side and any(name in s for s in sides) for each in side}
    return tuple(n for n, v in model.variables.items() if n in found and v.role == "param" and v.domain == "real")


def latents(derivation: Derivation) -> list[Latent]:
    model, joint = derivation.model, derivation.general.joint
    return [
        Latent(
            name,
            tuple(index.dim for index in value.loops),
            tuple(index.dim for index in own),
            model.variables[name].labels,
            name in derivation.plates.lagged,
            _slopes(model, name),
        )
        for name, (value, own) in joint.values.items()
    ]


def quadratic_columns(derivation: Derivation) -> tuple[str, ...]:
    """The real columns through whose first two moments alone the rows enter the fit."""
    algorithm, plates = derivation.complete, derivation.plates
    if len(plates.order) != 1 or plates.sequence or not is_divisible(derivation):
        return ()
    exprs = [algorithm.loglik, *algorithm.q]

    def is_quadratic(symbols: list[Symbol]) -> bool:
        return all(degree(expr, symbols) <= 2 for expr in exprs)

    chosen: list[Symbol] = []
    variables = derivation.model.variables
    for name in sorted(variables, key=lambda name: variables[name].role != "observed"):
        variable, symbol = variables[name], algorithm.joint.translate.symbols.get(name)
        if (
            symbol
            and symbol.role == "data"
            and not symbol.labels
            and variable.dims[:1] == plates.order
            and any(symbol in e.sources for e in exprs)
            and is_quadratic([*chosen, symbol])
        ):
            chosen.append(symbol)
    return tuple(symbol.name for symbol in chosen)


def is_unimodal(derivation: Derivation) -> bool:
    """Without latents Q is the objective. Under a constraint that is not convex, concavity proves nothing."""
    algorithm, variables = derivation.complete, derivation.model.variables.values()
    solved = [each.name for each in algorithm.m_step.updates if isinstance(each, Closed) and each.certain]
    plain = not algorithm.e_step.conditionals and not derivation.interior
    plain &= all(each.domain in ("real", "positive") for each in variables if each.role == "param")
    return plain and not derivation.general.e_step.conditionals and has_one_maximum(algorithm.q, solved)
