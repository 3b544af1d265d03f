"""The arrays that a derivation computes: a symbol for each, and a note of those that still need a definition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from emdsl.algebra.build import INFINITY, MINUS_INFINITY, ZERO
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Expr, Index, Output, Ref, Sum, Symbol, symbol_of, walk
from emdsl.derive.derivation import Algorithm
from emdsl.notation.expressions import Notation
from emdsl.notation.layout import (
    CLAUSE,
    COMMA,
    Fenced,
    Math,
    Name,
    Row,
    Sign,
    Word,
    bracketed,
    call,
    commas,
    given,
    indexed,
    joined,
    logarithm,
    minus,
    raised,
)
from emdsl.notation.names import Names
from emdsl.notation.tidy import is_symmetric, tidy

MOMENTS = ("_mean_log", "_mean", "_var", "_lag_cov", "_cov")
NORMAL_POSTERIORS = ("normal_posterior", "scalar_normal_posterior")


def outputs_in(exprs: Iterable[Expr]) -> list[Output]:
    return [node.array for node in walk(*exprs) if isinstance(node, Ref) and isinstance(node.array, Output)]


def axes_of(output: Output) -> tuple[str, ...]:
    return (*output.core, *[index.dim for index in output.call.batch])


class Arrays:
    def __init__(self, names: Names, algorithm: Algorithm) -> None:
        self.names = names
        joint, conditionals = algorithm.joint, algorithm.e_step.conditionals
        loops = [index.dim for term in joint.terms for index in term.loops]
        self.repeated = list(dict.fromkeys([*reversed(joint.plates.order), *loops]))
        self.times = {latent.time.dim for latent in joint.hidden.values() if latent.time}
        values = [(symbol_of(value), each) for each in conditionals for value in each.values]
        self.latents = {symbol.name: symbol for symbol, _ in values if symbol}
        self.stacked = {s.name: each.names for s, each in values if s and len(each.names) > len(each.values)}
        self.several = len(conditionals) > 1
        results = [result for each in conditionals for result in each.results.values()]
        self.whole_results = {result.array.name for result in results if isinstance(result, Ref)}
        self.variants: dict[tuple[str, tuple[str, ...]], list[int]] = {}  # the forms of arrays that would look alike
        self.originals: dict[str, Output] = {}  # the first array of each name
        self.defined = {output.form for output in outputs_in(value for value, _ in algorithm.e_step.updates)}
        self.pending: list[Output] = []
        self.abbreviations: dict[int, tuple[Math, Math | None, list[int]]] = {}
        numbered = {name.rstrip("0123456789") for name in names.declared}
        self.statistic_letter = names.fresh(*[letter for letter in "STW" if letter not in numbered] or "S")
        self.statistics: dict[int, tuple[int, Sum]] = {}
        self.shown: set[int] = set()  # the forms of the statistics that were shown

    def in_order(self, indices: Iterable[Index]) -> list[Index]:
        """Groups, then rows, then the rest as they are declared."""
        dims = [*self.repeated, *self.names.model.dimensions]
        return sorted(indices, key=lambda index: dims.index(index.dim) if index.dim in dims else len(dims))

    def statistic(self, expr: Sum, notation: Notation) -> Math:
        number, _ = self.statistics.setdefault(expr.form, (len(self.statistics) + 1, expr))
        self.shown.add(expr.form)
        at = [notation.letters[index] for index in self.in_order(expr.free)]
        return indexed(self.statistic_letter, at, Fenced(Word(str(number))))

    def abbreviate(self, expr: Expr, letter: Math, tag: Math | None, order: Sequence[Index]) -> None:
        """Where `expr` is a whole operand, show it as a letter with these subscripts."""
        expr = tidy(expr)
        if expr not in (ZERO, INFINITY, MINUS_INFINITY):
            self.abbreviations[expr.form] = letter, tag, [expr.free.index(i) for i in order if i in expr.free]

    def operand(self, expr: Expr, notation: Notation, without: Sequence[Index] = ()) -> Math:
        expr = tidy(expr)
        if expr.form not in self.abbreviations:
            return notation.show(expr)
        letter, tag, places = self.abbreviations[expr.form]
        return indexed(letter, [notation.letters[expr.free[n]] for n in places if expr.free[n] not in without], tag)

    def matrix(self, element: Expr, core: Sequence[Index], notation: Notation) -> Math:
        """The whole matrix whose rows and columns are `core`."""
        element, inner = tidy(element), notation.over(core)
        if element.form in self.abbreviations:
            return self.operand(element, inner, core)
        symbol = symbol_of(element)
        if symbol and list(element.args[-2:]) == list(core):
            lead = map(notation.position, element.args[:-2], symbol.dims)
            return self.names.element(symbol.name, lead, "old" * (notation.mark_old and symbol.role == "old"))
        return call("matrix", given(inner.show(element), [inner.letters[index] for index in core]))

    def settle(self, *elements: Expr) -> None:
        """The caller has defined these itself."""
        forms = {output.form for output in outputs_in(elements)}
        self.pending = [output for output in self.pending if output.form not in forms]

    def tag(self, latent: str) -> Math | None:
        return self.names.variable(latent.replace("#", " ")) if self.several else None

    def element(self, expr: Ref, notation: Notation) -> Math:
        output = expr.array
        assert isinstance(output, Output)
        at = list(map(notation.position, expr.args, axes_of(output)))
        order = [*notation.letters.values(), *at]
        if is_symmetric(expr):
            at[:2] = sorted(at[:2], key=order.index)
        if output.call.function in ("inverse_and_logdet", "inverse") or self.is_bare_inverse(output):
            return self._of_matrix(expr, output, at, notation)
        primes = self._register(output)
        moment = None if primes else self._moment(output, at, notation)
        return moment or self._lettered(output, at, primes)

    def is_bare_inverse(self, output: Output) -> bool:
        """The inverse of a precision from which a latent scale was taken out is not itself a covariance."""
        inverse = output.call.function in NORMAL_POSTERIORS and output.result != "log_volume"
        return inverse and output.name not in self.whole_results

    def _outer_axes(self, output: Output) -> int:
        """An array that depends on an outer latent comes back with leading batch axes for that latent's values."""
        original = self.originals.setdefault(output.name, output)
        replaced = any(symbol.role == "latent" for symbol in original.sources - output.sources)
        own, first = (Counter(index.dim for index in each.call.batch) for each in (output, original))
        return (own - first).total() if replaced else 0

    def _register(self, output: Output) -> str:
        """Note that the array is in use. Returns the primes that tell it from others of its name."""
        if output.form not in self.defined and not self._outer_axes(output):
            self.defined.add(output.form)
            self.pending.append(output)
        forms = self.variants.setdefault((output.name, tuple(sorted(axes_of(output)))), [])
        forms += [output.form] * (output.form not in forms)
        return "′" * forms.index(output.form)

    def _of_matrix(self, expr: Ref, output: Output, at: list[Math], notation: Notation) -> Math:
        core = [Index(index.dim) for index in output.call.operands[0].core]
        if not core:
            return raised(self.operand(operand_at(expr, 0, ()), notation), Word("−1"))
        matrix = self.matrix(operand_at(expr, 0, core), core, notation)
        return indexed(Fenced(raised(matrix, Word("−1"))), at[:2]) if output.core else logarithm(matrix, "log det")

    def _moment(self, output: Output, at: list[Math], notation: Notation) -> Math | None:
        """As an expectation, variance or covariance, given whatever other subscripts it has."""
        kind = next((suffix for suffix in MOMENTS if output.name.endswith(suffix)), "")
        stem = output.name.removesuffix(kind)
        symbol = self.latents.get(stem) or self.latents.get(stem.removeprefix("inverse_"))
        if not kind or symbol is None:
            return None
        left = list(zip(axes_of(output), at))
        core, dims = len(output.core), list(symbol.dims)
        paired = kind.endswith("cov") and core >= 2 and output.core[0] == output.core[1]
        second = left.pop(1)[1] if paired else None
        if not output.call.function and any(axes_of(output).count(dim) > dims.count(dim) for dim in dims):
            return None
        # A call has its core axes first, and those of its unit last.
        candidates = [*range(core - paired), *reversed(range(core - paired, len(left)))]
        own: list[Math | None] = []
        for dim in dims:
            place = next((place for place in candidates if left[place][0] == dim), None)
            candidates = [other for other in candidates if other != place]
            own.append(None if place is None else left[place][1])
        value = self._transformed(symbol, stem, notation.latent(symbol, own, back=kind == "_lag_cov"))
        if 0 in candidates and core:  # a beta, as the pair of x and 1 - x
            candidates.remove(0)
            pair: dict[Math, Math] = {Word("0"): value, Word("1"): minus(Word("1"), value)}
            value = pair.get(at[0]) or indexed(Fenced(commas(pair.values())), at[:1])
        if (second and second != own[-1]) or kind == "_lag_cov":
            name, value = "Cov", commas([value, notation.latent(symbol, [*own[:-1], second] if second else own)])
        else:
            name, value = "E" if "mean" in kind else "Var", logarithm(value) if kind == "_mean_log" else value
        return bracketed(name, given(value, [left[place][1] for place in sorted(candidates)]))

    @staticmethod
    def _transformed(symbol: Symbol, stem: str, value: Math) -> Math:
        return value if stem == symbol.name else raised(value, Word("−1"))

    def _lettered(self, output: Output, at: list[Math], primes: str) -> Math:
        function, name, dims = output.call.function, output.name, axes_of(output)
        extra = len(output.call.batch) - output.call.pinned if output.call.pinned else self._outer_axes(output)
        outer = range(len(output.core), len(output.core) + extra)
        own = [place for place in range(len(at)) if place not in outer]
        own.sort(key=lambda place: self.repeated.index(dims[place]) if dims[place] in self.repeated else len(dims) + 99)
        subscripts = [at[place] for place in own]
        if outer and not own:
            subscripts = [at[place] for place in outer]
        elif outer:
            parts = [joined([at[place] for place in places], COMMA, level=CLAUSE) for places in (own, outer)]
            subscripts = [Row((parts[0], Sign("|", False), parts[1]), CLAUSE)]

        def lettered(choices: str, latent: str) -> Math:
            return indexed(self.names.fresh(*[each + primes for each in choices]), subscripts, self.tag(latent))

        if output.result == "log_norm":
            return logarithm(lettered("Z", name.removeprefix("log_norm_")))
        if output.result == "log_volume":
            return logarithm(lettered("V", name.removesuffix("_log_volume")))
        if function in ("finite_posterior", "finite_chain"):
            return lettered("ξ" if output.result == "link" else "rγ", name.partition("_")[2])
        stems = [stem for stem in (*self.latents, *self.names.model.variables) if name.startswith(stem + "_")]
        if not stems:
            return indexed(Name(name.replace("#", "_") + primes), subscripts)
        stem = max(stems, key=len)
        words = (stem.partition("#")[2] + name[len(stem) :]).replace("_", " ").strip()
        return indexed(self.names.variable(stem.partition("#")[0]), subscripts, Word(words + primes))
