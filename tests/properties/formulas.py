"""Random expressions and distributions, over shared parameters, inputs and random variables."""

import re
from dataclasses import dataclass, replace

from .forms import BOUNDS, FORMS, KINKED_FORMS, KINKED_USES, LAW_FORMS, NARROWER, USES
from .parts import Scope

DOMAINS = {"R": "real", "P": "positive", "U": "unit", "X": "real", "N": "count", "C": "binary"}
ARRAYS = {"V": ("real", 1), "Q": ("positive", 1), "W": ("simplex", 1), "T": ("simplex", 2), "M": ("covariance", 2)}
ARRAYS |= {"G": ("generator", 2), "Y": ("orthogonal", 2), "L": ("correlation", 2)}
NUMBERS = {"R": (0, 0.3, -0.5), "P": (1, 0.8, 1.5), "U": (0.4, 0.5), "X": (0.3,), "N": (1, 2), "C": (0, 1)}
SLOT = re.compile(r"\b(?:[RPUCNXVQWTMGYL]\d?|STATE|LINE|CUTS|AXIS)\b")


@dataclass(frozen=True)
class Known:
    """A random variable that expressions may use."""

    text: str
    kind: str


class Formulas:
    def __init__(self, scope: Scope, known=(), axis=None, kinks=False):
        """`axis` is the dimension of vectors; lists are drawn only over the default one."""
        self.scope, self.model, self.known, self.axis, self.kinks = scope.lesser(), scope.model, known, axis, kinks
        self.unused = [*scope.needed, *known]
        self.used = {}
        self.numbers = True  # the values of a distribution are numbers, and so can be truncated

    def dim(self):
        return self.axis or self.model.dim("E", self.model.choose(2, 2, 3))

    def fill(self, form, depth):
        if "...]" in form:
            size, item = self.model.sizes[self.dim()], form[1]
            shares = {2: "[U1, 1 - U1]", 3: "[U1 / 2, 1 - U1, U1 / 2]"}
            form = shares[size] if item == "U" else f"[{', '.join(item * size)}]"
        if self.axis and isinstance(self.model.labels[self.axis][0], str):  # such a label is no number
            form = form.replace("(e + 1)", f"(e != {self.model.label(self.axis, 0)})")
        same = {}

        def drawn(found):
            slot = found[0]
            if slot not in same or not slot[-1].isdigit():
                same[slot] = self.draw(slot.rstrip("1"), depth)
            return same[slot]

        return SLOT.sub(drawn, form)

    def draw(self, kind, depth):
        model = self.model
        if kind == "AXIS":
            return self.dim()
        if kind == "CUTS":
            return self.scope.table("cut", "ordered", [model.dim("Cut", 2)])
        if kind == "STATE":
            states = [each for each in self.scope.optional if each.labels == self.dim()]
            self.unused = [each for each in self.unused if each not in states[-1:]]
            return states[-1].text if states else self.scope.column(self.dim())
        if kind == "LINE":
            return f"(1.05 + {self.scope.table('a', 'real')} * {self.leaf('X')})"
        if depth < 0:
            return self.leaf(kind)
        if used := self.variable(kind):
            return used
        if depth and kind in FORMS and model.chance(0.25 if kind in "CNX" else 0.45):
            kinked = self.kinks and kind in KINKED_FORMS and model.chance(0.15)
            forms = [form for form in (KINKED_FORMS if kinked else FORMS)[kind] if not (self.axis and "..." in form)]
            return self.named(self.fill(model.choose(*forms), depth - 1))
        return self.leaf(kind)

    def named(self, text):
        """An expression as an operand: in brackets, or through a `let`."""
        if "t-" in text or self.scope.plain or not self.model.twist(0.12):
            return f"({text})"
        varies = re.search(rf"\b[{self.scope.loops}]\b", text)
        return self.model.let(text, self.scope.loops if varies else "")

    def variable(self, kind):
        """Perhaps an expression of a random variable: most likely of one that nothing uses yet."""
        model = self.model
        for each in self.known:
            forms = USES.get(each.kind + kind, [])
            forms = KINKED_USES.get(each.kind + kind, forms) if self.kinks and model.chance(0.4) else forms
            if forms and not (self.axis and each.kind in "VW") and model.chance(0.75 if each in self.unused else 0.12):
                self.unused = [other for other in self.unused if other != each]
                return f"({self.fill(model.choose(*forms), -1).format(each.text)})"
        return None

    def leaf(self, kind):
        model, scope = self.model, self.scope
        choices = [each for each in self.unused if not isinstance(each, Known)]
        if kind == "C" and scope.optional and model.chance(0.7):
            choice = model.choose(*choices or scope.optional)
            self.unused = [other for other in self.unused if other != choice]
            return f"({scope.test(choice)})"
        if kind in "CNX" or (kind in DOMAINS and not choices and model.chance(0.3)):
            if scope.plain or model.chance(0.25):
                value = model.choose(*NUMBERS[kind])
                return model.const(value) if model.chance(0.2) else f"({value})" if value < 0 else str(value)
            return scope.column(DOMAINS[kind])
        if kind in self.used and not choices and model.chance(0.3):
            return model.choose(*self.used[kind])
        domain, rank = ARRAYS.get(kind) or (DOMAINS[kind], 0)
        domain = "between -1 and 1" if domain == "real" and model.twist(0.06) else domain
        scope = replace(scope, needed=tuple(choices), optional=tuple(c for c in scope.optional if c not in choices))
        self.unused = [other for other in self.unused if other not in choices]
        designed = kind == "R" and scope.predictor()
        text = f"({designed})" if designed else scope.table("a", domain, [self.dim() for _ in range(rank)])
        self.used.setdefault(kind, []).append(text)
        return text

    def law(self, depth=2, kind=None, nesting=2):
        """A distribution whose values are of that kind: plain, truncated or chosen."""
        model, kind = self.model, kind or self.model.choose(*"RRRPPUNNBV")
        if nesting and self.numbers and kind in BOUNDS and model.twist(0.16 if kind != "B" else 0.03):
            inner = self.law(depth, kind, nesting - 1)
            low, high = (self.fill(model.choose(*ends), 0 if self.kinks else -1) for ends in BOUNDS[kind])
            return f"Truncated({inner}, {low}, {high})"
        if nesting and model.twist(0.12):
            condition, other = self.draw("C", 1), model.choose(*NARROWER.get(kind, kind))
            return f"({self.law(depth - 1, kind, nesting - 1)} if {condition} else {self.law(depth - 1, other, 0)})"
        forms = [form for form in LAW_FORMS[kind] if self.kinks or not (self.known and "Laplace" in form)]
        forms = [form for form in forms if not (self.scope.plain and "STATE" in form)]
        return self.fill(model.choose(*forms), max(depth, 0))
