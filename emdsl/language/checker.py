"""Text to a checked model. Every mistake that can be found without data is found here."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from emdsl.language import constraints, declarations, draws, formulas
from emdsl.language.errors import ModelError, plain_lines
from emdsl.language.limits import MAX_AXES
from emdsl.language.model import (
    Between,
    Derived,
    Draw,
    Equals,
    Fix,
    Given,
    Loop,
    LoopIndex,
    Model,
    Node,
    Operation,
    Previous,
    Prior,
    Span,
    Variable,
)
from emdsl.language.parser import Syntax, parse
from emdsl.language.scope import Namespace
from emdsl.language.shapes import is_implicit
from emdsl.language.trees import expressions_of, nodes_in, uses_in

Statement = Draw | Equals | Between | Given | Prior | Fix
_TOP_LEVEL = {
    "data_dims": declarations.data_dims,
    "sized_dim": declarations.sized_dim,
    "range_dim": declarations.range_dim,
    "const": declarations.const,
    "param": declarations.param,
    "input": declarations.inputs,
    "design": formulas.design,
    "distribution": declarations.distribution,
}
_ANYWHERE: dict[str, Callable[[Namespace, Syntax], Statement | None]] = {
    "let": declarations.let,
    "prior": constraints.prior,
    "fix": constraints.fix,
    "latent": draws.draw,
    "observed": draws.draw,
    "equals": draws.equals,
    "between": draws.between,
    "given": draws.given,
}
_RANDOM = ("latent", "observed", "equals")


def check_source(text: str, filename: str) -> Model:
    """Raises a located `ModelError` at the first mistake."""
    source = plain_lines(text)
    try:
        return _check(parse(source), source, filename)
    except ModelError as error:
        raise error.located(source, filename) from None


def _check(program: Sequence[Syntax], source: str, filename: str) -> Model:
    later = {name.text: name.span for syntax in reversed(list(_flat(program))) for name in _names_declared(syntax)}
    scope = Namespace(later=later)
    foreseen = _foresee(scope, program) if any(map(_has_initially, _flat(program))) else {}
    # Later steps may widen a chain's support or give it labels; the model is then checked once more with those.
    for _ in range(2):
        needed = {dim for v in foreseen.values() if isinstance(v, Variable) for dim in (*v.dims, v.labels)}
        implicit = {name: d for name, d in scope.dimensions.items() if name in needed and is_implicit(name)}
        scope = Namespace(later=later, foreseen=foreseen, dimensions=implicit)
        checked = [found for syntax in _in_scope(scope, program) if (found := _statement(scope, syntax))]
        if all(scope.variables.get(name) == variable for name, variable in foreseen.items()):
            break
        foreseen = {name: scope.variables[name] for name in foreseen}
    statements = tuple(found for found in checked if isinstance(found, Draw | Equals | Between))
    priors = tuple(found for found in checked if isinstance(found, Prior))
    fixes = [*constraints.absorbing_states(statements, scope.variables), *[f for f in checked if isinstance(f, Fix)]]
    _require_complete(scope, statements, priors, program[-1].span if program else Span(1, 1, 1, 1))
    return Model(
        source=source,
        filename=filename,
        dimensions=scope.dimensions,
        variables=scope.variables,
        distributions=scope.distributions,
        statements=statements,
        priors=priors,
        fixes=tuple(fixes),
        derived=tuple(_derived(scope)),
        lets=tuple(Derived(name, (*let.captured, *let.indices), let.value) for name, let in scope.lets.items()),
        size_rules=tuple(scope.size_rules.values()),
        fingerprint=hashlib.sha256(ascii(program).encode()).hexdigest()[:16],
        given=_joined(scope, [found for found in checked if isinstance(found, Given)], statements),
    )


def _joined(scope: Namespace, givens: Sequence[Given], statements: Sequence[Draw | Equals | Between]) -> Given | None:
    """Several conditions are one, that all of them hold."""
    bounded = {statement.name for statement in statements if isinstance(statement, Between)}
    for each in givens:
        if [loop.index for loop in each.loops] != [loop.index for loop in givens[0].loops]:
            hint = "Put both in one loop."
            raise ModelError(each.span, f"this 'given' and that on line {givens[0].span.line} select other units", hint)
        for use in uses_in(each.condition):
            if scope.variables[use.name].role == "latent" and use.name not in bounded:
                raise ModelError(use.span, f"'{use.name}' is hidden, so it cannot decide which units are recorded")
    if len(givens) < 2:
        return givens[0] if givens else None
    return replace(givens[0], condition=Operation("and", tuple(g.condition for g in givens), span=givens[0].span))


def _flat(program: Sequence[Syntax]) -> Iterator[Syntax]:
    for syntax in program:
        yield from _flat(syntax.parts[1:]) if syntax.kind == "for_block" else (syntax,)


def _names_declared(syntax: Syntax) -> Sequence[Syntax]:
    first = syntax.parts[0]
    if syntax.kind in ("prior", "fix", "between", "given"):
        return ()
    if first.kind == "heads":
        return [head.parts[0] for head in first.parts]
    return syntax.parts if syntax.kind == "data_dims" else first.parts[:1] or (first,)


def _in_scope(scope: Namespace, program: Sequence[Syntax]) -> Iterator[Syntax]:
    """Each simple statement, while `scope` holds the loops around it."""
    for syntax in program:
        if syntax.kind != "for_block":
            yield syntax
            continue
        outer = scope.loops, scope.indices, scope.blocks
        random = set(_random_names(syntax.parts[1:]))
        for header in syntax.parts[0].parts:
            loop = _loop(scope, header)
            scope.loops, scope.indices = (*scope.loops, loop), scope.indices | {header.parts[0].text: loop.index}
            scope.blocks = scope.blocks | {loop.index.name: random}
        yield from _in_scope(scope, syntax.parts[1:])
        scope.loops, scope.indices, scope.blocks = outer


def _loop(scope: Namespace, header: Syntax) -> Loop:
    name, over, *grouping = header.parts
    scope.require_unused(name)
    if len(scope.loops) == MAX_AXES:
        raise ModelError(header.span, f"loops are nested deeper than the limit of {MAX_AXES}")
    index = LoopIndex(name.text, span=name.span, labels=scope.dimension(over))
    if not grouping:
        return Loop(index)
    word, by = grouping
    if word.text != "by":
        raise ModelError(word.span, f"expected 'by' or ':', but found '{word.text}'")
    hint = f"The input after 'by' names each row's sequence:  input {by.text}[{over.text}] : Subject"
    variable = scope.variables.get(by.text)
    if variable is None or variable.role != "input":
        raise scope.unknown(by, "input", scope.variables, hint)
    if variable.labels is None or variable.dims != (over.text,):
        raise ModelError(by.span, f"'{by.text}' must hold one label for each '{over.text}'", hint)
    return Loop(index, by.text)


def _statement(scope: Namespace, syntax: Syntax) -> Statement | None:
    if syntax.kind in _ANYWHERE:
        return _ANYWHERE[syntax.kind](scope, syntax)
    if scope.loops:
        raise ModelError(syntax.span, "this declaration cannot be inside a loop", "Move it above the 'for' line.")
    _TOP_LEVEL[syntax.kind](scope, syntax)
    return None


def _foresee(scope: Namespace, program: Sequence[Syntax]) -> dict[str, Variable | ModelError]:
    """Type each latent and observation from the first step alone, so that `[t-1]` can come before its declaration."""
    try:
        for syntax in _in_scope(scope, program):
            _sketch(scope, syntax)
    except ModelError as error:
        # The full pass reports it, unless it finds an earlier mistake.
        scope.failed = dict.fromkeys(scope.later, error) | scope.failed
    return {
        name: scope.variables.get(name) or scope.failed[name]
        for name in _random_names(program)
        if name in scope.variables or name in scope.failed
    }


def _sketch(scope: Namespace, syntax: Syntax) -> None:
    try:
        if _has_initially(syntax):
            draws.declare_from_first_step(scope, syntax)
        else:
            _statement(scope, syntax)
    except ModelError as error:
        if syntax.kind in _TOP_LEVEL:
            raise
        for name in _names_declared(syntax):
            scope.failed.setdefault(name.text, error)


def _has_initially(syntax: Syntax) -> bool:
    return syntax.kind in _RANDOM and len(syntax.parts) == 3


def _random_names(program: Sequence[Syntax]) -> list[str]:
    return [_names_declared(syntax)[0].text for syntax in _flat(program) if syntax.kind in _RANDOM]


def _expressions(statement: Draw | Equals | Between | Prior) -> tuple[Node, ...]:
    if isinstance(statement, Equals):
        return (statement.value,)
    if isinstance(statement, Between):
        return (statement.low, statement.high)
    initially = statement.initially if isinstance(statement, Draw) else None
    return (*expressions_of(statement.distribution), *expressions_of(initially))


def _require_complete(
    scope: Namespace, statements: Sequence[Draw | Equals | Between], priors: Sequence[Prior], end: Span
) -> None:
    if all(isinstance(s, Draw) and scope.variables[s.name].role == "latent" for s in statements):
        hint = "Say what the data are:  observed y[i] ~ Normal(mu, sigma)"
        raise ModelError(Span(end.line, 1, end.line, 1), "the model observes nothing", hint)
    used = {use.name for statement in (*statements, *priors) for use in uses_in(*_expressions(statement))}
    seen = {dim for v in scope.variables.values() if v.role == "observed" for dim in (*v.dims, v.labels)}
    seen |= {dim for rule in scope.size_rules.values() for dim in (rule.dim, rule.other)}
    for name, variable in scope.variables.items():
        if variable.role == "param" and name not in used:
            raise ModelError(variable.span, f"no distribution uses the parameter '{name}', so it cannot be estimated")
        if f"#{name}" in variable.dims and f"#{name}" not in seen:
            hint = "Give Dirichlet a vector, with one element for each category."
            raise ModelError(variable.span, f"nothing says how many elements '{name}' has", hint)
    constraints.require_one_each(priors)
    _require_same_sequences(statements)


def _require_same_sequences(statements: Sequence[Draw | Equals | Between]) -> None:
    """All the chains along a dimension divide it into the same sequences."""
    first: dict[str | None, Loop] = {}
    for statement in statements:
        steps = {node.of for node in nodes_in(*_expressions(statement)) if isinstance(node, Previous)}
        for loop in (loop for loop in statement.loops if loop.index in steps):
            earlier = first.setdefault(loop.index.labels, loop)
            if earlier.by != loop.by:
                message = f"this loop and the one on line {earlier.index.span.line} split '{loop.index.labels}'"
                raise ModelError(loop.index.span, f"{message} into different sequences", "Give both the same 'by'.")


def _derived(scope: Namespace) -> Iterator[Derived]:
    of_parameters = {dim for variable in scope.variables.values() if variable.role == "param" for dim in variable.dims}
    for name, let in scope.lets.items():
        roles = {scope.variables[use.name].role for use in uses_in(let.value)}
        indices = (*let.captured, *let.indices)
        sized = all(index.labels in of_parameters or scope.labels(index.labels or "") for index in indices)
        if "param" in roles and roles <= {"param", "const"} and let.value.labels is None and sized:
            yield Derived(name, indices, let.value)
