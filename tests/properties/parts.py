"""Random arguments and distributions, which depend on whatever is in scope."""

from dataclasses import dataclass, replace

from .sketch import LOOP_DIMS, Prior, indexed


@dataclass(frozen=True)
class Choice:
    """Something with finitely many values."""

    text: str
    dim: str
    labels: str | None  # None where its values are 0, 1, ... and not a dimension's labels


@dataclass(frozen=True)
class Scope:
    """What the arguments of one statement may use. The first argument uses all of `needed` and `shifts`."""

    model: object
    loops: str
    needed: tuple = ()
    optional: tuple = ()
    shifts: tuple = ()  # real values that enter a linear predictor
    plain: bool = False  # no inputs

    def given(self, *choices):
        return replace(self, needed=self.needed + choices)

    def shifted(self, *shifts):
        return replace(self, shifts=self.shifts + shifts)

    def lesser(self):
        return replace(self, needed=(), optional=self.needed + self.optional, shifts=())

    def column(self, kind, *own):
        loops = self.loops if not own and self.model.chance(0.5) else self.loops[0]
        return indexed(self.model.input("x", [*(LOOP_DIMS[loop] for loop in loops), *own], kind), loops)

    def covariates(self, probability):
        return not self.plain and self.model.chance(probability)

    def table(self, stem, domain, own=(), closed=False, span=None):
        """A parameter for each combination of some choices."""
        model = self.model
        choices = [*self.needed, *(choice for choice in self.optional if model.chance(0.5))]
        if choices and model.chance(0.15) and "[" in choices[0].text:
            rest = replace(self, needed=tuple(choices[1:]), optional=())
            first, second = (rest.table(stem, domain, own, closed, span) for _ in range(2))
            return f"({first} if {self.test(choices[0])} else {second})"
        if self.loops and model.twist(0.06):
            choices = [self.unit(), *choices]
        dims = (*(choice.dim for choice in choices), *own)
        alike = [name for name, p in model.parameters.items() if (p.domain, p.dims, p.span) == (domain, dims, span)]
        name = model.choose(*alike) if alike and model.twist(0.3) else model.param(stem, domain, dims, closed, span)
        return indexed(name, [choice.text for choice in choices])

    def predictor(self, closed=False):
        """Now and then, a product of a design and its coefficients."""
        if self.plain or LOOP_DIMS[self.loops[0]] != self.model.rows or not self.model.twist(0.07):
            return None
        name, dim = self.model.design()
        return f"{name}[{self.loops[0]}] @ {self.table('b', 'real', [dim], closed)}"

    def unit(self):
        """The present row or group, as an index."""
        model, loop = self.model, self.loops[0]
        owners = [name for name, dim in model.label_dims.items() if dim == "G"]
        if owners and model.input_dims[owners[0]] == (LOOP_DIMS[loop],) and model.chance(0.6):
            return Choice(f"{owners[0]}[{loop}]", "G", "G")
        return Choice(loop, LOOP_DIMS[loop], None)

    def test(self, choice):
        return f"{choice.text} {self.model.choose('==', '!=')} {self.model.label(choice.labels, 1)}"

    def real(self, closed=False):
        model, lesser = self.model, self.lesser()
        terms = [self.predictor(closed) or self.table("a", "real", closed=closed)]
        for shift in self.shifts:
            terms.append(f"{lesser.table('k', 'real', closed=closed)} * {shift}" if model.chance(0.5) else shift)
        if self.covariates(0.3):
            terms.append(f"{lesser.table('b', 'real', closed=closed)} * {self.column('real')}")
        if self.covariates(0.15):
            own = model.dim("P", 2)
            terms.append(f"{self.column('real', own)} @ {lesser.table('b', 'real', [own], closed)}")
        if self.covariates(0.1) and self.loops[0] in "it":
            level = model.dim("L", 2, model.choose("data", "text", "range"))
            terms.append(f"{model.param('d', 'real', [level], closed, zero=(0,))}[{self.column(level)}]")
        text = " + ".join(terms)
        return model.let(text, self.loops) if len(terms) > 1 and "-1]" not in text and model.chance(0.2) else text

    def positive(self, closed=False, span=None):
        if self.shifts or (span is None and self.model.chance(0.15)):
            return f"exp(({self.real()}) / 2)"
        table = self.table("s", "positive", closed=closed, span=span)
        return f"{table} * {self.column('positive')}" if span is None and self.covariates(0.15) else table

    def spread(self, closed=True):
        lesser = self.lesser()
        form = self.model.choose("{}", "{}", "sqrt({})", "1 / sqrt({})")
        return form.format(lesser.positive(closed))

    def probability(self, closed=False):
        if self.shifts or self.model.chance(0.3):
            return f"{self.model.choose('sigmoid', 'sigmoid', 'normal_cdf')}({self.real()})"
        return self.model.choose("{}", "{}", "1 - {}").format(self.table("p", "unit", closed=closed))

    def shares(self, dim):
        model = self.model
        if not self.shifts and model.chance(0.75):
            return self.table("w", "simplex", [dim], closed=True)
        shifts = self.shifts or ([self.column("real")] if self.covariates(0.7) else [])
        slopes = [f"{self.lesser().table('b', 'real', [dim])} * {shift}" for shift in shifts]
        return f"softmax({' + '.join([self.table('a', 'real', [dim]), *slopes])})"

    def vector(self, dim):
        terms = [self.table("m", "real", [dim], closed=True)]
        terms += [f"{self.lesser().table('k', 'real', [dim], closed=True)} * {shift}" for shift in self.shifts]
        if self.covariates(0.25):
            own = self.model.dim("P", 2)
            terms.append(f"{self.lesser().table('B', 'real', [dim, own], closed=True)} @ {self.column('real', own)}")
        return " + ".join(terms)

    def covariance(self, dim):
        lesser, form = self.lesser(), self.model.choose("full", "full", "diagonal", "spherical")
        if form == "full":
            return lesser.table("S", "covariance", [dim, dim], closed=True)
        if form == "diagonal":
            return f"diag({lesser.table('v', 'positive', [dim], closed=True)})"
        return f"{lesser.table('v', 'positive', closed=True)} * eye({dim})"

    def shape(self, closed=False, span=(1.5, 3)):
        return self.lesser().positive(closed, span)

    def trials(self):
        return self.column("count") if self.covariates(0.5) else self.model.choose("4", self.model.const(3))


# A flag says whether the parameter in that place has a closed update.
REAL_LAWS = {
    "Normal": lambda s: f"Normal({s.real(True)}, {s.spread()})",
    "StudentT": lambda s: f"StudentT({s.shape(span=(7, 10))}, {s.real()}, {s.spread(False)})",
    "Laplace": lambda s: f"Laplace({s.real()}, {s.lesser().positive(True)})",
    "Gumbel": lambda s: f"Gumbel({s.real()}, {s.spread(False)})",
    "Logistic": lambda s: f"Logistic({s.real()}, {s.spread(False)})",
    "Precise": lambda s: f"Precise({s.real(True)}, {s.lesser().positive(True)})",
}
POSITIVE_LAWS = {
    "LogNormal": lambda s: f"LogNormal({s.real(True)}, {s.lesser().positive(True, (0.5, 0.8))})",
    "Exponential": lambda s: f"Exponential({s.positive(True)})",
    "Gamma": lambda s: f"Gamma({s.shape()}, {s.positive(True)})",
    "InverseGamma": lambda s: f"InverseGamma({s.shape(span=(6, 8))}, 5 * {s.positive(True)})",
    "Weibull": lambda s: f"Weibull({replace(s, optional=()).shape(span=(1.1, 2))}, {s.positive(True)})",
    "Rayleigh": lambda s: f"Rayleigh({s.positive(True)})",
    "Wald": lambda s: f"Wald({s.positive(True)}, {s.shape(True)})",
}
COUNT_LAWS = {
    "Poisson": lambda s: f"Poisson({s.positive(True)})",
    "Geometric": lambda s: f"Geometric({s.probability(True)})",
    "NegativeBinomial": lambda s: f"NegativeBinomial({s.shape()}, {s.positive()})",
    "Binomial": lambda s: f"Binomial({s.trials()}, {s.probability(True)})",
    "Planck": lambda s: f"Planck({s.positive()})",
}
OTHER_LAWS = {
    "Bernoulli": lambda s: f"Bernoulli({s.probability(True)})",
    "Beta": lambda s: f"Beta(2 * {s.positive()}, {s.shape()})",
    "Power": lambda s: f"Power({s.positive(True)})",
    "VonMises": lambda s: f"VonMises({s.real()}, {s.shape()})",
    "Multinomial": lambda s: f"Multinomial({s.shares(s.model.dim('W', 3))})",
    "Dirichlet": lambda s: f"Dirichlet({s.table('s', 'positive', [s.model.dim('W', 3)], span=(1.5, 3))})",
    "MvNormal": lambda s: f"MvNormal({s.vector(s.model.dim('D', 3))}, {s.covariance('D')})",
}
SIMPLE_LAWS = REAL_LAWS | POSITIVE_LAWS | COUNT_LAWS | OTHER_LAWS
EMISSIONS = [*SIMPLE_LAWS, "Categorical", "OrderedLogistic", "OrderedProbit", "Truncated", "either"]
# Smooth in a continuous parent, as the oracle's grids need.
SMOOTH_EMISSIONS = [name for name in EMISSIONS if name not in ("Laplace", "Dirichlet", "Truncated", "VonMises")]


def numerically(model, build):
    """Build something whose parameters need not have closed updates."""
    before = set(model.parameters)
    built = build()
    for name in set(model.parameters) - before:
        model.parameters[name].closed = False
    return built


def truncated_law(scope):
    model = scope.model
    name, low, high = model.choose(
        ("Normal", "-1", "inf"),
        ("Normal", "-1.5", "2"),
        ("Logistic", "-inf", "1"),
        ("StudentT", "-1", "3"),
        ("Poisson", "1", "inf"),
        ("Binomial", "1", "inf"),
        ("NegativeBinomial", "1", "6"),
        *((name, None, "inf") for name in POSITIVE_LAWS),
    )
    law = numerically(model, lambda: SIMPLE_LAWS[name](scope))
    return f"Truncated({law}, {low or scope.column('unit')}, {high})"


def either_law(scope):
    model = scope.model
    family = model.choose(REAL_LAWS, POSITIVE_LAWS, COUNT_LAWS)
    names = [name for name in family if not scope.shifts or name in SMOOTH_EMISSIONS]
    condition = scope.test(scope.needed[0]) if scope.needed else scope.column("binary")
    rest = replace(scope, needed=scope.needed[1:])
    first, second = (family[model.choose(*names)](rest) for _ in range(2))
    return f"{first} if {condition} else {second}"


def emit(scope, name=None):
    """Add an observation."""
    model, details = scope.model, {}
    name = name or model.choose(*(SMOOTH_EMISSIONS if scope.shifts else EMISSIONS))
    if name == "Categorical":
        details["labels"] = model.dim("C", 3, model.choose("sized", "range", "text"))
        law = f"Categorical({scope.shares('C')})"
    elif name.startswith("Ordered"):
        details["categories"] = 3
        law = f"{name}({scope.real()}, {model.param('cut', 'ordered', [model.dim('Cut', 2)])})"
    else:
        law = {**SIMPLE_LAWS, "Truncated": truncated_law, "either": either_law}[name](scope)
    return model.add("observed", "y", scope.loops, law, **details)


def states(model, sizes=(2, 2, 3)):
    return model.dim(model.fresh("K"), model.choose(*sizes), model.choose("sized", "sized", "range", "text"))


def finite(scope, role="latent"):
    """Add a variable with finitely many values."""
    model, form = scope.model, scope.model.choose("table", "table", "table", "coin", "list")
    if form == "table":
        dim = labels = states(model)
        law = f"Categorical({scope.shares(dim)})"
    elif form == "coin" or scope.shifts:
        dim, labels, law = model.dim("Two", 2), None, f"Bernoulli({scope.probability(True)})"
    else:
        p = scope.table("p", "unit", closed=True)
        shares = model.choose("[{0}^2, 2 * {0} * (1 - {0}), (1 - {0})^2]", "[{0} / 2, 1 - {0}, {0} / 2]")
        dim, labels, law = model.dim("Three", 3), None, f"Categorical({shares.format(p)})"
    name = model.add(role, "z", scope.loops, law, labels=labels)
    return Choice(indexed(name, scope.loops), dim, labels)


def add_priors(model):
    for name, parameter in model.parameters.items():
        laws = {
            "real": ["Normal(0.3, 2)", "Normal(0, 1)", "StudentT(4, 0, 2)"],
            "positive": ["Gamma(2, 1)", "InverseGamma(3, 2)", "LogNormal(0, 1)", "Exponential(0.5)"],
            "unit": ["Beta(2, 3)"],
            "simplex": ["Dirichlet(2)", "Dirichlet(1.5)"],
            "covariance": [f"InverseWishart(6, 2 * eye({parameter.dims[-1] if parameter.dims else 1}))"],
        }.get(parameter.domain)
        if laws and not parameter.held and model.chance(0.5):
            law = model.choose(*laws)
            model.priors[name] = Prior(law)
            parameter.closed &= law.startswith(("Normal", "Beta", "Dirichlet", "InverseWishart"))
