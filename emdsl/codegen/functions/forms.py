"""The functions of one `Form` of a fitter: preparation, E-step, statistics, M-step and score."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from emdsl.algebra.build import const, ref
from emdsl.algebra.calls import define, substitute
from emdsl.algebra.expr import Expr
from emdsl.codegen.functions.statistics import Pass, Statistics
from emdsl.codegen.lowering.lower import Lowering
from emdsl.codegen.lowering.operands import in_full, nested_function
from emdsl.codegen.lowering.separate import Separator
from emdsl.codegen.text.commentary import Commentary
from emdsl.codegen.text.glossary import Glossary
from emdsl.codegen.text.naming import shape_note
from emdsl.codegen.text.program import Op, Scope, literal
from emdsl.codegen.text.values import letters_for, slots, tuple_slots
from emdsl.derive.derivation import Algorithm, Derivation
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.derive.m_step.objective import HessianBlock, diagonal
from emdsl.derive.m_step.stacks import Stack

STAGES = ("prepare", "coefficients", "e_step")


def map_update(update: Closed | System, change: Callable[[Expr], Expr]) -> Closed | System:
    if isinstance(update, System):
        pieces = tuple(dataclasses.replace(piece, value=change(piece.value)) for piece in update.curvature)
        return dataclasses.replace(update, curvature=pieces)
    local = {} if update.certain else {basis: change(coefficient) for basis, coefficient in update.local.items()}
    return dataclasses.replace(update, values=tuple(map(change, update.values)), local=local)


def names_of(update: Closed | System) -> tuple[str, ...]:
    return update.names if isinstance(update, System) else (update.name,)


def _is_dense(update: Closed | System) -> bool:
    return isinstance(update, System) and update.kind == "newton" and any(each.is_dense for each in update.curvature)


def _side_name(side: str | tuple[str, ...]) -> str:
    return side if isinstance(side, str) else f"{side[0]}_to_{side[-1]}"


class FormBuilder:
    def __init__(
        self,
        derivation: Derivation,
        algorithm: Algorithm,
        attributes: dict[str, str],
        divisible: bool,
        prefix: str,
        glossary: Glossary,
    ) -> None:
        self.derivation, self.algorithm, self.attributes, self.prefix = derivation, algorithm, attributes, prefix
        self.separator = Separator(
            derivation.plates, algorithm is derivation.complete, [algorithm.loglik, *algorithm.q]
        )
        self.glossary, self.commentary = glossary, Commentary(derivation, algorithm)
        self.statistics = Statistics(self.separator, divisible, self.commentary)
        self.scopes: list[Scope] = []
        self.separated: list[str] = []
        self.scores = ""  # the function that Louis's identity needs, if there is one
        self.curvatures: dict[str, list[tuple[str, ...]]] = {}  # by function, the dimensions of its pieces
        self.centres = self.function(
            "centres", "d, g", "Where the data lie, so that squares are taken about that.", "g.centre"
        )
        stages = {
            "prepare": self.function(
                "prepare", "d, g", "All that needs the data alone: done once for each block.", "d"
            ),
            "coefficients": self.function(
                "coefficients", "p, g", "All that needs the parameters alone: once a pass.", "c"
            ),
            "e_step": self.function(
                "e_step", "d, c, g, infer", "The posterior of a block's latents, and its log-likelihood.", "post"
            ),
        }
        valued = [v.labels for v in derivation.model.variables.values() if v.role == "latent" and v.labels]
        self.lower = Lowering(
            self.separator, attributes, [*valued, *derivation.model.dimensions], stages, glossary, self.commentary
        )
        self.lower.formulas, self.lower.designs = self.statistics.formulas, derivation.designs

    def function(self, name: str, signature: str, doc: str, handle: str | None = None) -> Scope:
        self.scopes.append(Scope(self.prefix + name, signature, doc, handle))
        return self.scopes[-1]

    def build(self) -> None:
        m_step = self.algorithm.m_step
        scattered = {
            update.name: map_update(update, self.statistics)
            for update in m_step.updates
            if isinstance(update, Closed) and update.kind in ("covariance", "correlation")
        }
        stacks = [stack for update in m_step.updates if isinstance(update, System) for stack in update.stacks]
        score = self._slopes([name for name in m_step.gradient if name not in scattered], stacks) | scattered
        score = {name: score[name] for name in m_step.gradient}
        self.separated = [name for name in score if name not in self.statistics.entangled]
        planned, dense = [], [update for update in m_step.updates if _is_dense(update)]
        for update in m_step.updates:
            slopes = list(self._slopes(update.names, update.stacks).values()) if isinstance(update, System) else []
            own = (
                dataclasses.replace(update, curvature=()) if isinstance(update, System) and update in dense else update
            )
            summed = map_update(own, partial(self.statistics, as_derived=update.kind != "newton"))
            planned.append((update, summed, slopes, len(self.statistics.passes)))
            self.statistics.advance(names_of(update))

        self._centres()
        self.lower.begin(self.lower.stages["e_step"], STAGES)
        loglik = self.lower(self.separator.regrouped(self.algorithm.loglik)).op
        is_own = loglik.scope is self.lower.scope and not loglik.cheap and bool(loglik.template)
        self.lower.scope.exports[loglik if is_own else self.lower.scope.add("{0}", loglik)] = "loglik"
        sweeps = [self._pass(number) for number in range(len(self.statistics.passes))]
        self._m_step(planned, sweeps)
        self.lower.begin(
            self.function("score", "p, s, g", "The gradient of the objective, which is that of Q (Fisher's identity).")
        )
        slopes_by_name = {name: self._slope(name, slope) for name, slope in score.items()}
        for name, op in slopes_by_name.items():
            if not op.hint:
                op.hint, op.meaning = f"gradient_{name}", ("gradient", name)
        self.return_mapping(slopes_by_name)
        if pieces := [piece for update in dense if isinstance(update, System) for piece in update.curvature]:
            self._curvature("curvature", "Minus the Hessian of Q, in pieces, for the Newton step.", pieces)
            self._curvature("diagonal", "Its diagonal, which stands in for it where it is wide.", diagonal(pieces))

    def _curvature(self, name: str, doc: str, pieces: Sequence[HessianBlock]) -> None:
        """With statistics of its own, so that a pass can do without them."""
        lower, statistics = self.lower, Statistics(self.separator, self.statistics.divisible, self.commentary)
        pieces = [dataclasses.replace(piece, value=statistics(piece.value)) for piece in pieces]
        sums = self.function(f"statistics_of_{name}", "d, c, post, g, p", f"The sums that `{name}` needs.")
        lower.begin(sums, STAGES, hoists=name == "curvature")  # squares are not worth storing
        widths = len(lower.widths)
        self._sums(statistics.passes[0], 0)
        del lower.widths[widths:]  # they are no part of the usual pass
        lower.begin(self.function(name, "p, s, g", doc))
        operands: list[Op] = []
        lower.scope.returns = lower.scope.add(self._pieces(pieces, operands), *operands)
        self.curvatures[name] = [tuple(i.dim for i in dict.fromkeys(each.left + each.right)) for each in pieces]

    def _slopes(self, names: Sequence[str], stacks: Sequence[Stack]) -> dict[str, Expr]:
        """Gradients in terms of statistics. Those of stacked parameters are the elements of one array."""
        m_step, found = self.algorithm.m_step, dict[str, Expr]()
        for stack in stacks:
            whole = define(f"gradient_{_side_name(stack.names)}", self.statistics(stack.slope), stack.at)
            found |= {name: whole(const(place), *m_step.at[name]) for place, name in enumerate(stack.names)}
        return {name: found.get(name) or self.statistics(m_step.gradient[name]) for name in names}

    def _slope(self, name: str, slope: Expr | Closed | System) -> Op:
        if isinstance(slope, Expr):
            return in_full(self.lower, slope, self.algorithm.m_step.at[name])
        assert isinstance(slope, Closed)
        template = f"covariance_score(p.{self.attributes[name]}, {{0}}, {{1}})"
        return self.lower.scope.add(template, *self._scatter_and_count(slope))

    def _scatter_and_count(self, update: Closed) -> list[Op]:
        return [self.lower.at(update.values[0], update.at), self.lower.at(update.values[1], update.at[:-2], False)]

    def return_mapping(self, ops: Mapping[str, Op]) -> None:
        pairs = ", ".join(f"{literal(name)}: {{{place}}}" for place, name in enumerate(ops))
        self.lower.scope.returns = self.lower.scope.add("{{" + pairs + "}}", *ops.values())

    def _centres(self) -> None:
        lower = self.lower
        lower.begin(self.centres)
        for symbol, data in self.separator.centres.values():
            own, stem = [i for i in data.free if not self.separator.rows_in([i])], symbol.name.partition("#")[0]
            name = self.glossary.name(("centre", data.form), stem and f"{stem}_centre", "centre")
            values = lower.at(data, own + self.separator.rows_in(data.free))
            op = self.centres.add("centre_of({0})", values, stands_for=[symbol], note=shape_note(tuple(own)))
            self.centres.exports[op] = name
            lower.centres[symbol] = f"g.centre.{name}", tuple(range(len(own)))

    def _pass(self, number: int) -> Scope:
        if number:
            scope = self.function(
                f"statistics_{number + 1}", "d, c, post, g, p", "Sums that hold parameters just updated."
            )
        else:
            scope = self.function("statistics", "d, c, post, g", "A block's share of the sums that Q depends on.")
        self.lower.begin(scope, STAGES)
        self._sums(self.statistics.passes[number], number)
        return scope

    def _sums(self, sums: Pass, number: int) -> None:
        lower, ops = self.lower, {}
        for symbol, expr in sums.statistics.values():
            value = lower(self.separator.regrouped(expr))
            if len(value.axes) < len(expr.free):
                value = dataclasses.replace(
                    value, op=in_full(lower, self.separator.regrouped(expr), expr.free), axes=expr.free
                )
            multiple, derived = self.commentary.statistic(expr) or (0, None)
            derived = derived if multiple == 1 else None
            wanted = derived.name if derived else self.glossary.short_name(self.separator.regrouped(expr), True)
            meaning = ("statistic", number, expr.form) if derived or expr.has("old", "new", "soft") else expr.form
            name = self.glossary.name(meaning, wanted, "sum")
            traits = {"formula": derived.formula if derived else (), "note": shape_note(value.axes), "at": None}
            ops[name] = lower.titled(
                value.op, wanted, meaning, expr=self.separator.regrouped(expr), read_later=True, **traits
            )
            ops[name].stands_for.append(symbol)
            lower.statistics[symbol] = (
                f"s{number + 1 if number else ''}.{name}",
                tuple(map(expr.free.index, value.axes)),
            )
        self.return_mapping(ops)

    def _m_step(
        self, planned: Sequence[tuple[Closed | System, Closed | System, list[Expr], int]], sweeps: list[Scope]
    ) -> None:
        lower, scope = self.lower, self.function("m_step", "p, s, g, step", "Update each parameter in turn.")
        lower.begin(scope)
        lower.once(scope, "old", "Values(**vars(p))", hint="old", named=True)
        swept = 1
        for shown, update, slopes, passes in planned:
            scope.add("", heading=self.commentary.update(shown) if slopes else [""])
            for number in range(swept, passes):
                scope.add(f"s{number + 1} = step.sweep({sweeps[number].name}, p)", statement=True)
            swept = passes
            lower.exact_division = isinstance(update, Closed)
            call, operands = (
                self._system(update, slopes, _is_dense(shown)) if isinstance(update, System) else self._closed(update)
            )
            targets = ", ".join(f"p.{self.attributes[name]}" for name in names_of(update))
            heading = () if slopes else self.commentary.update(shown)
            scope.add(
                f"{f'({targets},)' if len(slopes) == 1 else targets} = step.{call}",
                *operands,
                statement=True,
                formula=heading,
            )
            for name in names_of(update):
                lower.forget(dataclasses.replace(self.algorithm.joint.translate.symbols[name], role="new"))
        lower.exact_division = False

    def _closed(self, update: Closed) -> tuple[str, list[Op]]:
        lower, name = self.lower, literal(update.name)
        if update.kind == "procrustes":
            return f"procrustes({name}, {{0}})", [lower.at(update.values[0], update.at)]
        if update.kind.endswith("eigenvectors"):
            axes = update.at, update.at[:-2] + update.at[-1:]
            of_rows = ", of_rows=True" * (update.kind == "row_eigenvectors")
            return f"eigenvectors({name}, {{0}}, {{1}}{of_rows})", list(map(lower.at, update.values, axes))
        if update.kind in ("covariance", "correlation"):
            return f"covariance({name}, {{0}}, {{1}})", self._scatter_and_count(update)
        operands = [lower.at(value, update.at, full_rank=False) for value in update.values]
        if update.certain and not operands[0].hint:
            operands[0].hint = f"count_{update.name}" if update.kind == "simplex" else f"new_{update.name}"
            operands[0].meaning = "update", update.kind, update.name
        if update.certain:
            return f"{'simplex' if update.kind == 'simplex' else 'closed'}({name}, {{0}})", operands
        parameter = dataclasses.replace(self.algorithm.joint.translate.symbols[update.name], role="new")
        hole = dataclasses.replace(parameter, role="nodes")
        local = substitute(update.local_objective, {parameter: partial(ref, hole)})
        q = nested_function(lower, f"q_of_{update.name}", hole, local, update.at)
        return f"best({name}, [{slots(operands)}], {{{len(operands)}}})", [*operands, q]

    def _system(self, update: System, slopes: list[Expr], dense: bool) -> tuple[str, list[Op]]:
        lower = self.lower
        operands: list[Op] = []
        for name, slope in zip(update.names, slopes):
            op = lower.at(slope, self.algorithm.m_step.at[name], full_rank=False)
            operands.append(op if op.cheap else lower.titled(op, f"gradient_{name}", ("gradient", name)))
        names = "(" + ", ".join(map(literal, update.names)) + "," * (len(slopes) == 1) + ")"
        pieces = f"step.curvature({names})" if dense else self._pieces(update.curvature, operands)
        return f"{update.kind}({names}, {tuple_slots(slopes)}, {pieces})", operands

    def _pieces(self, curvature: Sequence[HessianBlock], operands: list[Op]) -> str:
        """The template of their list, whose operands are appended."""
        lower, pieces = self.lower, []
        pairs = Counter((piece.first, piece.second) for piece in curvature)
        for piece in curvature:
            letters = letters_for(piece.left + piece.right)
            subscripts = ",".join("".join(letters[index] for index in side) for side in (piece.left, piece.right))
            pieces.append(
                f"({literal(piece.first)}, {literal(piece.second)}, {literal(subscripts)}, {{{len(operands)}}})"
            )
            op, pair = lower.at(piece.value, list(letters)), (piece.first, piece.second)
            if pairs[pair] == 1 and not op.cheap:
                op = lower.titled(op, "_".join(["curvature", *map(_side_name, pair)]), ("curvature", *pair))
            op.named |= not op.cheap
            operands.append(op)
        return f"[{', '.join(pieces)}]"

    def query(self, name: str, more: str, doc: str) -> Scope:
        self.scopes.append(Scope(name, "d, c, post, g" + more, doc))
        return self.scopes[-1]
