"""The text of `draw_sample`, which draws each variable given the earlier ones, for all rows at once.

Variables that depend on their own past are drawn a step at a time, with all sequences advancing together.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from emdsl.algebra.build import INFINITY, MINUS_INFINITY, ZERO, add, apply, delta, mul, ref
from emdsl.algebra.expr import Expr, Index, Operand, Symbol
from emdsl.codegen.lowering.lower import Lowering
from emdsl.codegen.lowering.operands import in_full, in_full_core
from emdsl.codegen.lowering.separate import Separator
from emdsl.codegen.text.commentary import Commentary
from emdsl.codegen.text.glossary import Glossary
from emdsl.codegen.text.program import SUM, Op, Printer, Scope, literal
from emdsl.codegen.text.values import slots, tuple_slots
from emdsl.derive.density.distributions import Densities
from emdsl.derive.density.translate import Lag, Translator, first_step, given, variable_symbol
from emdsl.derive.density.translate import Scope as Loops
from emdsl.derive.density.unseen import ancestors_of_condition, unit_variables
from emdsl.derive.derivation import Derivation
from emdsl.language import model as tree
from emdsl.language.trees import longest_lag, named_parts, nodes_in, uses_in
from emdsl.runtime.analysis.variates import FITTED_TOTALS, RECORDED, REPLAYABLE_FAMILIES

T = TypeVar("T")
Statement = tree.Draw | tree.Equals
Limits = tuple[Expr, Expr]

# The method of `Drawing` for each distribution that is not of scalars alone, and the rank of each argument.
ARRAY_METHODS = {
    "Categorical": ("categorical", (1,)),
    "OrderedLogistic": ("ordered_logistic", (0, 1)),
    "OrderedProbit": ("ordered_probit", (0, 1)),
    "Multinomial": ("multinomial", (1,)),
    "Dirichlet": ("dirichlet", (1,)),
    "MvNormal": ("multivariate_normal", (1, 2)),
    "InverseWishart": ("inverse_wishart", (0, 2)),
}
LOCAL_NAMES = ("rng", "now", "draw_sample")


def _time_of(statement: Statement) -> tree.LoopIndex:
    lags = [node.of for node in nodes_in(statement) if isinstance(node, tree.Previous)]
    return lags[0] if lags else statement.loops[-1].index


def _runs(statements: Sequence[Statement]) -> Iterator[tuple[Sequence[Statement], bool]]:
    """The statements in order: alone, or in runs that feed back into themselves and so must be stepped."""
    place = {statement.name: number for number, statement in enumerate(statements)}
    start, reach = 0, -1
    for number, statement in enumerate(statements):
        reach = max([reach, *(place.get(use.name, -1) for use in uses_in(statement))])
        if reach <= number:
            yield statements[start : number + 1], reach >= start
            start = number + 1


def _at_later_steps(symbol: Symbol, subscripts: tuple[Expr, ...], lag: Lag | None) -> Expr:
    """Past the first step of a sequence, the step before is simply the row before."""
    if lag is None or lag.steps > 1:
        return given(symbol)(subscripts, lag)
    return ref(symbol, *[add(each, -1) if axis == lag.axis else each for axis, each in enumerate(subscripts)])


class Simulation:
    def __init__(
        self, derivation: Derivation, attributes: dict[str, str], glossary: Glossary, commentary: Commentary
    ) -> None:
        self.model, self.plates = derivation.model, derivation.plates
        self.translate = Translator(self.model)
        self.densities = Densities(self.translate)
        self.symbols = self.translate.symbols | {
            name: variable_symbol(variable, "data")
            for name, variable in self.model.variables.items()
            if variable.role == "latent"
        }
        self.scope = Scope("draw_sample", "p, g, d, rng", "New latents and observations, for the inputs of a block.")
        stages = {name: Scope(name, "") for name in ("prepare", "coefficients", "e_step")}
        self.lower = Lowering(
            Separator(self.plates, False, []), attributes, list(self.model.dimensions), stages, glossary, commentary
        )
        self.lower.begin(self.scope, hoists=False)
        self.argument_names: set[str] = set()

    def build(self) -> None:
        statements = [each for each in self.model.statements if not isinstance(each, tree.Between)]
        self.scope.add("d, g = with_own_data(d, g)", statement=True)
        for statement in statements:
            self._keep_trials(statement)
            self._keep_first_steps(statement)
        deciding = ancestors_of_condition(self.model) if self.model.given else ()
        for run, stepped in _runs(statements):
            time = _time_of(run[0]) if stepped else None
            inside = [each for each in run if time and any(loop.index.labels == time.labels for loop in each.loops)]
            self.translate.readers = {name: given(symbol) for name, symbol in self.symbols.items()}
            for statement in run:
                if statement not in inside:
                    self._assign(statement)
            if time:
                self._stepped(inside, str(time.labels))
            for name in (each.name for each in run if each.name in deciding):
                arguments = f"d, {literal(name)}, {self._home(name)}, {name in unit_variables(self.model)}"
                self.scope.add(f"{self._home(name)} = unless_settled({arguments})", statement=True)
        bounds = self._bounds() | self._recorded()
        pairs = [f"{literal(each.name)}: {self._with_plate_last(each.name)}" for each in statements]
        pairs += [f"{literal(name)}: {{{place}}}" for place, name in enumerate(bounds)]
        self.scope.returns = self.scope.add("{{" + ", ".join(pairs) + "}}", *bounds.values())

    def _recorded(self) -> dict[str, Op]:
        """Whether each unit meets the condition of `given`. The others are drawn again."""
        if not self.model.given:
            return {}
        loops = {loop.index.name: Index(str(loop.index.labels)) for loop in self.model.given.loops}
        first, *others = loops.values()
        return {RECORDED: in_full(self.lower, self.translate(self.model.given.condition, loops), [*others, first])}

    def _keep_first_steps(self, statement: Statement) -> None:
        """What is `initially given` is not part of the model, so it is taken before the variable is replaced."""
        if isinstance(statement, tree.Draw) and getattr(statement.initially, "name", "") == tree.GIVEN:
            name, holder = statement.name, "d" if self._in_block(statement.name) else "g"
            sizes = [self.lower.extent(dim) for dim in self._stored(name, self.symbols[name].dims)]
            usual = {"positive": 1, "nonnegative": 1, "open_unit": 0.5}.get(self.model.variables[name].support, 0)
            values = f"{holder}.data.get({literal(name)}, {usual})"
            target = f"{holder}.data[{literal(name + tree.GIVEN)}]"
            self.scope.add(f"{target} = filled_out({values}, {tuple_slots(sizes)})", *sizes, statement=True)

    def _bounds(self) -> dict[str, Op]:
        """What the inputs say of each censored latent, as NAME#low and NAME#high, to set beside its draws."""
        self.translate.readers = {name: given(symbol) for name, symbol in self.symbols.items()}
        found = {}
        for each in self.model.statements:
            roles = {self.model.variables[use.name].role for use in uses_in(each)}
            if isinstance(each, tree.Between) and roles <= {"input", "const"} and self._in_block(each.name):
                scope = {loop.index.name: Index(str(loop.index.labels)) for loop in each.loops}
                axes = self._stored(each.name, list(scope.values()))
                for side, node, absent in (("low", each.low, MINUS_INFINITY), ("high", each.high, INFINITY)):
                    op = self.lower.at(self.densities.bound(node, scope, absent), axes)
                    found[f"{each.name}#{side}"] = op
        return found

    @staticmethod
    def trials(variable: tree.Variable) -> Symbol:
        return Symbol(f"{variable.name}#trials", "data", variable.dims[:-1])

    def _keep_trials(self, statement: Statement) -> None:
        """A Multinomial's totals are not part of the model, so they are taken before its counts are replaced."""
        variable = self.model.variables[statement.name]
        if isinstance(statement, tree.Draw) and next(named_parts(statement.distribution)).name == "Multinomial":
            holder, axis = ("d", -2) if self._in_block(variable.name) else ("g", -1)
            sizes = [self.lower.extent(dim) for dim in self._stored(variable.name, variable.dims[:-1])]
            counts = f"{holder}.data.get({literal(variable.name)})"
            target = f"{holder}.data[{literal(self.trials(variable).name)}]"
            fitted = f"g.data.get({literal(variable.name + FITTED_TOTALS)})"
            call = f"trials_like(rng, {counts}, {axis}, {tuple_slots(sizes)}, {fitted})"
            self.scope.add(f"{target} = {call}", *sizes, statement=True)

    def _in_block(self, name: str) -> bool:
        return self.lower.separator.in_block(self.symbols[name])

    def _home(self, name: str) -> str:
        return f"{'d' if self._in_block(name) else 'g'}.data[{literal(name)}]"

    def _with_plate_last(self, name: str) -> str:
        axes = [axis for axis, dim in enumerate(self.symbols[name].dims) if dim in self.plates.order]
        return f"np.moveaxis({self._home(name)}, {axes[0]}, -1)" if axes and axes[0] else self._home(name)

    def _stored(self, name: str, axes: Sequence[T]) -> list[T]:
        return [*axes[1:], *axes[:1]] if self._in_block(name) else list(axes)

    def _stepped(self, statements: Sequence[Statement], time: str) -> None:
        lower, functions = self.lower, []
        for statement in statements:
            variable = self.model.variables[statement.name]
            sizes = [lower.extent(dim) for dim in self._stored(variable.name, variable.dims)]
            zeros = f"np.zeros({tuple_slots(sizes)}{', np.intp' * bool(variable.labels)})"
            self.scope.add(f"{self._home(variable.name)} = {zeros}", *sizes, statement=True)
        self.translate.readers = {name: partial(_at_later_steps, symbol) for name, symbol in self.symbols.items()}
        for name in ("begin", "advance"):
            scope, now = Scope(name, "now", outer=self.scope), Symbol("now", "nodes", (time,), labels=time)
            lower.holes[now] = scope.add("now", cheap=True, fresh=False, hint="now")
            with lower.inside(scope):
                for statement in statements:
                    self._assign(statement, now, name == "begin")
            del lower.holes[now]
            # The printer writes only what a function's result needs, so the assignments are operands of its None.
            assignments = [op for op in scope.ops if op.statement]
            functions.append(self.scope.add("", scope.add("None", *assignments, cheap=True), hint=name, body=scope))
        first = lower(ref(first_step(time), Index(time))).op
        lagged = [each.name for each in statements if each.name in self.plates.lagged]
        states = [self._state(name) for name in lagged] if all(map(self._is_replayable, statements)) else []
        operands = [first, *functions, self.scope.add("rng", cheap=True), *states]
        self.scope.add(f"run_steps({slots(operands)})", *operands, statement=True)

    def _is_replayable(self, statement: Statement) -> bool:
        """Whether a step takes the same random numbers whatever the step before it was."""
        if isinstance(statement, tree.Equals):
            return True
        names = {part.name for part in named_parts(statement.distribution)}
        truncated = any(isinstance(node, tree.Truncated) for node in nodes_in(statement))
        lag = longest_lag(statement)
        one_step = lag is None or lag.steps == 1
        return one_step and not truncated and names <= REPLAYABLE_FAMILIES - set(self.model.distributions)

    def _state(self, name: str) -> Op:
        variable = self.model.variables[name]
        axis = self._stored(name, range(len(variable.dims))).index(self.plates.lagged[name])
        labels = self.lower.extent(variable.labels) if variable.labels else self.scope.add("0", cheap=True)
        return self.scope.add(f"({self._home(name)}, {axis}, {{0}})", labels, cheap=True)

    def _assign(self, statement: Statement, now: Symbol | None = None, first: bool = False) -> None:
        """Draw a variable: everywhere, or at the steps `now`, which are all `first` or all later."""
        lower, variable = self.lower, self.model.variables[statement.name]
        loops = [Index(str(loop.index.labels)) for loop in statement.loops]
        own = [Index(dim) for dim in variable.dims[len(loops) :]]
        time = next((index for index in reversed(loops) if now and index.dim == now.labels), None)
        scope = {
            loop.index.name: ref(now, index) if now and index is time else index
            for loop, index in zip(statement.loops, loops)
        }
        stored = self._stored(variable.name, loops + own)

        def shape(axes: Sequence[Index]) -> Op:
            sizes = [lower.scope.add("len(now)", cheap=True) if i is time else lower.extent(i.dim) for i in axes]
            return lower.scope.add(tuple_slots(sizes), *sizes, cheap=True, fresh=False)

        if isinstance(statement, tree.Equals):
            value = lower.at(self.translate(statement.value, scope, *own), stored)
            value = lower.scope.add("filled_out({0}, {1})", value, shape(stored))
        else:
            batch = tuple(index for index in stored if index in loops)
            drawing = lower.scope.add(f"Drawing(rng, {literal(variable.name)}, {{0}})", shape(batch), hint="drawing")
            draw = Branches(self, variable, scope, batch, tuple(own))
            lag = longest_lag(statement)
            if statement.initially and not first and (not now or (lag and lag.steps > 1)):
                at_first = self.translate.initial_steps(statement, scope)
                value = draw.either(drawing, at_first, statement.initially, statement.distribution, None)
            else:
                value = draw(drawing, statement.initially if first and statement.initially else statement.distribution)
            order = tuple([*own, *batch].index(index) for index in stored)
            if order != tuple(sorted(order)):
                value = lower.scope.add(f"np.transpose({{0}}, {order}).copy()", value)
        target = self._home(variable.name)
        if time:
            target += f"[{':, ' * stored.index(time)}now]"
        elif variable.labels:
            value = lower.scope.add("np.asarray({0}, np.intp)", value)
        value.hint = variable.name
        lower.scope.add(f"{target} = {{0}}", value, statement=True)

    def density_function(self, distribution: tree.Named) -> Op:
        """The log density, up to a constant, at values [nodes, draws], given arguments [draws]."""
        lower = self.lower
        names = ["value", *[f"argument_{number + 1}" for number in range(len(distribution.arguments))]]
        self.argument_names.update(names)
        node, draw = Index("#nodes"), Index("#draws")
        scope, values = Scope("", ", ".join(names), outer=self.scope), []
        outer_holes = dict(lower.holes)
        for name in names:
            axes = (node, draw) if name == "value" else (draw,)
            hole = Symbol(name, "nodes", tuple(index.dim for index in axes))
            lower.holes[hole] = scope.add(name, cheap=True, fresh=False, hint=name)
            values.append(ref(hole, *axes))
        with lower.inside(scope):
            result = lower.at(self.densities.kernel(distribution.name, *values), (node, draw))
            result = scope.add("filled_out({0}, value.shape)", result)
        lower.holes = outer_holes
        return self.scope.add("", result, hint=f"log_density_{distribution.name}", body=scope)


class Branches:
    """Draws one variable from a distribution. Each result has the variable's own axes, then `batch`."""

    def __init__(
        self,
        simulation: Simulation,
        variable: tree.Variable,
        scope: Loops,
        batch: tuple[Index, ...],
        own: tuple[Index, ...],
    ) -> None:
        self.simulation, self.variable, self.scope, self.batch, self.own = simulation, variable, scope, batch, own
        self.lower, self.translate, self.densities = simulation.lower, simulation.translate, simulation.densities

    def __call__(self, drawing: Op, distribution: tree.Distribution, limits: Limits | None = None) -> Op:
        if isinstance(distribution, tree.Either):
            condition = self.translate(distribution.condition, self.scope)
            return self.either(drawing, condition, distribution.then, distribution.otherwise, limits)
        if isinstance(distribution, tree.Truncated):
            low = self.densities.bound(distribution.low, self.scope, MINUS_INFINITY)
            high = self.densities.bound(distribution.high, self.scope, INFINITY)
            return self(drawing, distribution.inner, _within((low, high), limits))
        if distribution.name in (tree.EXACTLY, tree.GIVEN):
            return self._certain(drawing, distribution)
        if self.densities.scalar(distribution.name) is None:
            return self._array(drawing, distribution)
        value, labels = self._scalar(drawing, distribution, limits), self.variable.labels
        if labels and labels[0] != "#":
            dim = literal(labels)
            value = self.lower.scope.add(f"{{0}}.positions({{1}}, g.numbers({dim}), {dim})", drawing, value)
        return value

    def either(
        self, drawing: Op, condition: Expr, then: tree.Distribution, otherwise: tree.Distribution, limits: Limits | None
    ) -> Op:
        values = []
        for holds, branch in ((condition, then), (apply("not", condition), otherwise)):
            part = self.lower.scope.add("{0}.where({1})", drawing, self._elements(holds), hint="branch")
            values.append(self(part, branch, limits))
        return self.lower.scope.add("{0} + {1}", *values, binds=SUM, hint=self.variable.name)

    def _certain(self, drawing: Op, named: tree.Named) -> Op:
        kept = Symbol(self.variable.name + tree.GIVEN, "data", self.variable.dims)
        if named.name == tree.GIVEN:
            value = ref(kept, *self.scope.values(), *self.own)
        else:
            value = self.translate(named.arguments[0], self.scope, *self.own)
        operand = in_full_core(self.lower, Operand(self.own, value), self.batch)
        return self.lower.scope.add(f"{{0}}.certain({{1}}, {len(self.own)})", drawing, operand, hint=self.variable.name)

    def _elements(self, expr: Expr) -> Op:
        return self.lower.at(expr, self.batch, full_rank=False)

    def _scalar(self, drawing: Op, named: tree.Named, limits: Limits | None) -> Op:
        arguments = [self._elements(argument()) for argument in self.densities.arguments(named, self.scope)]
        family = None if named.name in self.translate.model.distributions else named.name
        if family and not limits:
            operands, call = arguments, f"scalar({literal(family)}, {slots(arguments, 1)})"
        else:
            scalar = self.densities.scalar(named.name)
            ends = [self._elements(end) for end in _within(self.densities.limits(named, self.scope), limits)]
            discrete = scalar is not None and scalar.support in ("count", "binary")
            operands = [self.simulation.density_function(named), *ends, *arguments]
            call = f"limited({literal(family)}, {{1}}, {discrete}, {slots(operands[1:], 2)})"
        return self.lower.scope.add("{0}." + call, drawing, *operands, hint=self.variable.name)

    def _array(self, drawing: Op, named: tree.Named) -> Op:
        if named.name == "Jump":  # the times are given, so a death is drawn as a state that has been reached by then
            end = Index(named.arguments[0].shape[-1])
            chances = Operand((end,), self.densities.jump(named, self.scope, end, ZERO))
            return self.lower.scope.add("{0}.categorical({1})", drawing, in_full_core(self.lower, chances, self.batch))
        method, ranks = ARRAY_METHODS[named.name]
        dim = self.own[0].dim if self.own else named.arguments[-1].shape[-1]
        operands = []
        for node, rank in zip(named.arguments, ranks):
            core = tuple(Index(dim) for _ in range(rank))
            value = self.translate(node, self.scope, *core)
            if rank == 2 and not node.shape:
                value = mul(value, delta(*core))
            operands.append(in_full_core(self.lower, Operand(core, value), self.batch))
        if named.name == "Multinomial":
            operands.append(self._elements(ref(self.simulation.trials(self.variable), *self.scope.values())))
        return self.lower.scope.add(
            f"{{0}}.{method}({slots(operands, 1)})", drawing, *operands, hint=self.variable.name
        )


def _within(limits: Limits, others: Limits | None) -> Limits:
    return (apply("max", limits[0], others[0]), apply("min", limits[1], others[1])) if others else limits


def simulation_text(simulation: Simulation) -> str:
    simulation.build()
    return Printer([simulation.scope], simulation.lower.glossary, {*LOCAL_NAMES, *simulation.argument_names}).functions[
        0
    ]
