"""The functions by which a fit predicts: each variable's law given the latents, its mixture over them, and a draw."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from emdsl.algebra.budget import OverBudget, limited
from emdsl.algebra.build import ONE, ZERO, apply, replace
from emdsl.algebra.calls import substitute
from emdsl.algebra.collect import TooLarge
from emdsl.algebra.expr import Expr, Index
from emdsl.codegen.functions.forms import STAGES, FormBuilder
from emdsl.codegen.functions.simulation import Simulation
from emdsl.codegen.lowering.lower import Lowering
from emdsl.codegen.lowering.operands import in_full, in_full_core
from emdsl.codegen.spec.facts import columns
from emdsl.codegen.text.program import Op, Scope, literal
from emdsl.codegen.text.values import slots, tuple_slots
from emdsl.derive.density.gaps import IndependentGaps
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.plates import Plates
from emdsl.derive.density.points import none_applies
from emdsl.derive.density.terms import Inapplicable
from emdsl.derive.density.translate import given
from emdsl.derive.density.unseen import ancestors_of_condition
from emdsl.derive.derivation import Algorithm, Derivation
from emdsl.derive.prediction.laws import Summand, Target
from emdsl.derive.prediction.mixtures import Averager
from emdsl.derive.prediction.posteriors import NOISE, joint_draw, posterior_of
from emdsl.language import model as tree
from emdsl.language.trees import longest_lag, named_parts, nodes_in, uses_in
from emdsl.runtime.base.spec import Column, Predictable

_WHOLE = Summand(ONE, "", ())


def targets_of(model: tree.Model, plates: Plates, known: Sequence[Column]) -> Iterator[Target]:
    """Every random variable, and each `let` that needs no more than a fit reads."""
    random = [each for each in model.statements if not isinstance(each, tree.Between)]
    read = {
        *[each.name for each in (*random, *known)],
        *[n for n, v in model.variables.items() if v.role in ("param", "const")],
    }
    sized = {dim for name in read for dim in (*model.variables[name].dims, model.variables[name].labels)}
    sized |= {name for name, dim in model.dimensions.items() if dim.labels}
    yield from (Target(model, plates, each) for each in random)
    for let in model.lets:
        dims, lag = [*[index.labels for index in let.indices], *let.value.shape], longest_lag(let.value)
        names = {use.name for use in uses_in(let.value)}
        varies = any(model.variables[name].role not in ("param", "const") for name in names)
        on_plates = sum(dim in plates.order for dim in dims)
        named = [node.labels for node in nodes_in(let.value) if isinstance(node, tree.Label)] + [let.value.labels]
        if not set(named).isdisjoint(plates.order):  # blocks number their rows and groups anew
            continue
        if (
            varies
            and names <= read
            and set(dims) <= sized
            and on_plates < 2
            and (not lag or lag.of.labels in plates.times)
        ):
            yield Target(model, plates, let)


def _stored(plates: Plates, axes: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(sorted(axes, key=lambda index: index.dim in plates.order))


def _returned(lower: Lowering, target: Target, parts: Sequence[Summand]) -> Op:
    """A list of `LawPart`s."""
    found, cells = list[Op](), _stored(target.plates, target.axes)
    for part in parts:
        atoms = tuple(index for index in part.atoms if index not in part.nodes) + part.nodes

        def array(expr: Expr, axes: tuple[Index, ...] = atoms + cells) -> Op:
            return lower.at(lower.separator.regrouped(expr), axes, full_rank=bool(expr.free))

        arguments = list(map(array, part.arguments))
        leading = lower.scope.constant(part.family), lower.scope.add(tuple_slots(arguments), *arguments, cheap=True)
        keywords = {
            name: array(getattr(part, name))
            for name in ("weight", "low", "high")
            if getattr(part, name) != getattr(_WHOLE, name)
        }
        counts = {"atoms": len(atoms), "nodes": len(part.nodes)}
        keywords |= {name: lower.scope.constant(count) for name, count in counts.items() if count}
        if part.covariance:
            keywords["covariance"] = in_full_core(lower, part.covariance, cells)
        title = f"part_{len(found) + 1}"
        found.append(lower.scope.call("LawPart", *leading, hint=title, meaning=("summand", title)))
        for name, op in keywords.items():
            found[-1].pass_also(op, name)
    return lower.scope.add(f"[{slots(found)}]", *found)


def law_functions(simulation: Simulation, targets: Sequence[Target]) -> dict[str, Scope]:
    """For each target, a function that reads the latents as data."""
    simulation.translate.readers = {name: given(symbol) for name, symbol in simulation.symbols.items()}
    routines, lower = {}, simulation.lower
    for target in targets:
        name = lower.glossary.name(("law", target.name), f"law_of_{target.name}", "law")
        routines[target.name] = Scope(name, "p, g, d")
        lower.begin(routines[target.name], hoists=False)
        with limited():  # each has a budget of its own, so that unused `let`s cannot make a model too large
            lower.scope.returns = _returned(lower, target, target.parts(simulation.densities))
    return routines


def _predicted(joint: Joint, target: Target) -> list[Summand]:
    """A latent is itself, and so is an empty cell that has a latent. Any other cell is a fresh draw."""
    name, cell = target.name, (*target.loops, *target.own)
    if name not in joint.values or isinstance(joint.filled.get(name), IndependentGaps):
        parts = target.parts(joint.densities)
    elif (points := joint.points.get(name)) and name in joint.hidden and not joint.hidden[name].event:
        parts = [target.exactly(point.value).times(point.applies) for point in points]
        parts.append(target.exactly(joint.hidden[name].at()).times(none_applies(points)))
    else:
        value, own = joint.values[name]
        seen = joint.seen(name, *cell) if joint.may_be_empty(name) else ZERO
        hidden = replace(value.expr, dict(zip((*value.loops, *own), cell)) | {seen: ZERO})
        parts = [part.times(seen) for part in target.parts(joint.densities) if seen != ZERO]
        parts.append(target.exactly(hidden).times(apply("not", seen)))
    for latent, solved in joint.determined:
        values = {latent.symbol: lambda *at, x=latent, solved=solved: replace(solved, dict(zip(x.unit, at)))}
        parts = [part.mapped(partial(substitute, values=values)) for part in parts]  # type: ignore[arg-type]
    return parts


def build_predictions(form: FormBuilder, prefix: str, targets: Sequence[Target]) -> None:
    """Adds `posterior_draw` and `predictive` to the general form."""
    lower, joint = form.lower, form.algorithm.joint
    unseen = joint.model.unseen
    conditionals = [c for c in form.algorithm.e_step.conditionals if c.names[0].partition("#")[0] not in unseen]
    posteriors = [posterior_of(joint, conditional) for conditional in conditionals]
    scope = form.query(prefix + "posterior_draw", ", noise", "One joint draw of the latents, and of empty cells.")
    lower.begin(scope, STAGES, False)
    lower.holes[NOISE] = scope.add("noise", cheap=True, fresh=False)
    put, drawn = joint_draw(posteriors), {}
    for name, (value, own) in joint.values.items():
        axes = _stored(joint.plates, (*value.loops, *own))
        drawn[name] = in_full(lower, lower.separator.regrouped(put(value.expr)), axes, always=True)
    form.return_mapping(drawn)
    del lower.holes[NOISE]

    functions = {}
    for target in targets:
        if not is_random(joint, target):
            continue
        parts = []
        with limited(), suppress(Inapplicable, TooLarge, OverBudget):  # the runtime then averages over draws
            parts = Averager(joint, posteriors, target).mixture(_predicted(joint, target))
        if parts:
            title = f"{prefix}predictive_{target.name}"
            functions[target.name] = lower.glossary.name(("predictive", prefix, target.name), title, "predictive")
            lower.begin(form.query(functions[target.name], "", ""), STAGES, False)
            with limited():
                lower.scope.returns = _returned(lower, target, parts)
    scope = form.query(
        prefix + "predictive", ", name", "A variable's distribution given the data, if the rules give it."
    )
    table = ", ".join(f"{literal(name)}: {function}" for name, function in functions.items())
    exact = scope.add("{{" + table + "}}", hint="exact", meaning="exact predictives", named=True)
    scope.returns = scope.add("{0}[name](d, c, post, g) if name in {0} else None", exact)


def is_random(joint: Joint, target: Target) -> bool:
    """Whether its distribution depends on the posterior."""
    names = {use.name for use in uses_in(target.statement)}
    return not joint.values.keys().isdisjoint(names | {target.name})


def _spans_units(model: tree.Model, plates: Plates, let: tree.Derived) -> bool:
    nodes = list(nodes_in(let.value))
    dims = [node.index.labels for node in nodes if isinstance(node, tree.Total)]
    dims += [node.of.labels for node in nodes if isinstance(node, tree.LabelValue)]
    dims += [dim for use in uses_in(let.value) for dim, i in zip(model.variables[use.name].dims, use.indices) if not i]
    return not set(dims).isdisjoint(plates.order)


def _predictable(joint: Joint, model: tree.Model, target: Target, law: object) -> Predictable:
    statement, refused, noise = target.statement, "", target.name
    names = tuple(dict.fromkeys(use.name for use in uses_in(statement)))
    if isinstance(statement, tree.Draw):
        laws = list(named_parts(statement.distribution))
        noise = "" if any(law.name == "Jump" and len(law.arguments) > 3 for law in laws) else noise
        refused = "it is a matrix" * (laws[0].name == "InverseWishart")
    else:
        same = [
            s.name for s in model.statements if isinstance(s, tree.Draw) and s.loops == getattr(statement, "loops", 0)
        ]
        inner = [name for name in names if name in same and model.variables[name].role == "latent"]
        inner = [name for name in inner if model.variables[name].dims == model.variables[target.name].dims]
        noise = inner[0] if len(inner) == 1 else ""
    if model.given and target.name in ancestors_of_condition(model):
        noise = ""
        if model.variables[target.name].role == "observed":
            refused = (
                f"the 'given' on line {model.given.span.line} selects units by it. Use simulate for recorded units"
            )
    if model.given and isinstance(statement, tree.Derived):
        selecting = [name for name in ancestors_of_condition(model) if model.variables[name].role == "observed"]
        refused = "it reads an observation that a 'given' selects units by" * any(name in names for name in selecting)
    lag = longest_lag(statement)
    return Predictable(
        target.name,
        tuple(index.dim for index in (*target.loops, *target.own)),
        law,  # type: ignore[arg-type]
        names,
        target.labels,
        noise,
        lag.steps if lag else 0,
        is_random(joint, target),
        refused,
        getattr(getattr(statement, "initially", None), "name", "") == tree.GIVEN,
        isinstance(statement, tree.Derived) and _spans_units(model, joint.plates, statement),
    )


def _filtered_by_rule(general: Algorithm) -> tuple[str, ...]:
    """A chain filters itself if it is the last to be integrated out, and the others need only its present step."""
    joint, conditionals = general.joint, general.e_step.conditionals
    if not conditionals or conditionals[-1].rule != "chain" or joint.plates.coupled or joint.model.given:
        return ()
    chains = [joint.hidden[name] for name in conditionals[-1].names]
    befores = [latent.before for latent in joint.hidden.values() if latent.before]
    inner = [each.log_joint for each in conditionals[:-1]] + [value.expr for value, _ in joint.values.values()]
    on_steps = all(chains[0].time in latent.unit for latent in joint.hidden.values())
    return tuple(joint.values) * (on_steps and all(expr.sources.isdisjoint(befores) for expr in inner))


def prediction_facts(derivation: Derivation, targets: Sequence[Target], laws: Sequence[object]) -> dict[str, object]:
    """Fields of `Spec`."""
    model, joint = derivation.model, derivation.general.joint
    bounds = tuple(each for each in model.statements if isinstance(each, tree.Between))
    others = {use.name for use in uses_in(model.given, *[each for each in model.statements if each not in bounds])}
    inputs = {each.name for each in columns(derivation) if not (each.observed or each.only_bound)} - others
    return {
        "predictables": [_predictable(joint, model, target, law) for target, law in zip(targets, laws)],
        "censored": tuple(dict.fromkeys(each.name for each in bounds)),
        "censoring": tuple(sorted(inputs & {use.name for use in uses_in(bounds)})),
        "filtered_by_rule": _filtered_by_rule(derivation.general),
    }
