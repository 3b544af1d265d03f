"""The distributions, from scipy.stats. Every array has one last axis for the points at which it is evaluated."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg, special, stats

REAL, POSITIVE, UNIT = (-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0)
MOST_REJECTIONS = 100
LEAST_LOG_MASS = -600


@dataclass
class Law:
    logp: object
    draw: object  # from a generator, for arguments at one point
    kind: str = "continuous"  # or finite, count, normal vector, simplex, counts, matrix, point
    size: int = 0  # of the states or of the vector
    support: tuple = REAL  # each end is a number, or one for each point
    kinks: list = field(default_factory=list)  # the values at which the density bends or jumps
    mass: object = None  # of a closed interval, for a law of single numbers
    moments: tuple = ()  # the mean and covariance of a normal vector, with the points first
    rank: object = None  # of an array: from its value, P(a summary is less) and P(it is no more)
    atoms: tuple = ()  # the values that may have a mass beside a density
    unrecorded: object = None  # `logp` of an empty cell, where that differs
    far_log_mass: object = None  # the logarithm of `mass`, where that is too small to be held
    peaks: tuple = ()  # the values at which the density may be very narrow

    def log_mass(self, low, high):
        plain = np.log(self.mass(low, high))
        lost = plain < LEAST_LOG_MASS
        return np.where(lost, self.far_log_mass(low, high), plain) if self.far_log_mass and lost.any() else plain

    def ranks(self, x):
        """P(X < x) and P(X <= x). For a draw from the law, a uniform point between the two is uniform."""
        if self.rank:
            return self.rank(x)
        upper = self.mass(-np.inf, x)
        at_x = self.mass(x, x) if self.kind == "finite" or self.atoms else np.exp(self.logp(x)) * (self.kind == "count")
        return upper - at_x, upper


class Untamed(Exception):
    """A draw lies beyond what the oracle can compute."""


def scalar(family, support, *arguments, kinks=(), peaks=(), **keywords):
    discrete = isinstance(family, stats.rv_discrete)
    density = family.logpmf if discrete else family.logpdf

    def at_ends(low, high, *functions):
        low, high = np.maximum(low, support[0]), np.minimum(high, support[1])
        low = np.ceil(low) - 1 if discrete else low
        return [function(end, *arguments, **keywords) for function in functions for end in (low, high)]

    def mass(low, high):
        below, upto, over, beyond = at_ends(low, high, family.cdf, family.sf)
        return np.maximum(np.where(below > 0.5, over - beyond, upto - below), 0.0)

    def far_log_mass(low, high):
        below, upto, over, beyond = at_ends(low, high, family.logcdf, family.logsf)
        more, less = np.where(below > over, over, upto), np.where(below > over, beyond, below)
        return np.where(more > less, more + np.log(-np.expm1(less - more)), -np.inf)

    return Law(
        lambda x: density(x, *arguments, **keywords),
        lambda rng: family.rvs(*arguments, **keywords, size=1, random_state=rng),
        "count" if discrete else "continuous",
        support=support,
        kinks=list(kinks),
        peaks=peaks,
        mass=mass,
        far_log_mass=far_log_mass,
    )


def pick(table, index):
    """`table[index]` at each point."""
    index = np.asarray(index).astype(int)
    if index.size == 1:
        return table[index.item()]
    table = np.broadcast_to(table, (*table.shape[:-1], index.size))
    return np.take_along_axis(table, index.reshape((1,) * (table.ndim - 1) + (-1,)), 0)[0]


def categorical(p):
    values = np.arange(len(p))[:, None]

    def mass(low, high):
        return np.where((p >= 0).all(0), (p * ((values >= low) & (values <= high))).sum(0), np.nan)

    return Law(lambda x: np.log(mass(x, x)), lambda rng: rng.choice(len(p), 1, p=p[:, 0]), "finite", len(p), mass=mass)


def expm(matrix):
    return np.moveaxis(linalg.expm(np.moveaxis(matrix, -1, 0).clip(-1e30, 1e30)), 0, -1).clip(0)


def jump(rates, state, time, dead=None):
    """A death at a known time has a density: the chance of each living state, times its rate of dying."""
    reached = pick(expm(rates * time), state)
    law = categorical(reached)
    if dead is None:
        return law
    dying = np.log((reached * pick(rates.swapaxes(0, 1), dead)).sum(0))

    def logp(death):
        return lambda x: np.where((x == dead) & (state != dead), death, law.logp(x))

    return replace(law, logp=logp(dying), unrecorded=logp(-np.inf))


def ordered(cdf, eta, cuts):
    below = cdf(cuts - eta)
    return categorical(np.maximum(np.diff(below, axis=0, prepend=0.0, append=1.0), 0.0))


def binomial(n, p):
    law = scalar(stats.binom, (0, n), n, p)
    law.size = int(n.max()) + 1
    return law


def normal_logpdf(residual, cov):
    """For points on the first axis, which scipy.stats cannot do with a covariance for each."""
    distance = (residual * (np.linalg.inv(cov) @ residual[..., None])[..., 0]).sum(-1)
    return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * cov)[1])


def normal_vector(mean, cov):
    mean, cov = np.broadcast_to(mean, (len(cov), mean.shape[-1])).T, np.moveaxis(cov, -1, 0)

    def logp(x):
        seen = ~np.isnan(x[:, 0])
        return normal_logpdf((x.T - mean)[:, seen], cov[:, seen][:, :, seen])

    def draw(rng):
        return rng.multivariate_normal(mean[0], cov[0])[:, None]

    def rank(x):
        return [stats.chi2.cdf(2 * (logp(mean.T) - logp(x)), len(x))] * 2

    return Law(logp, draw, "normal vector", cov.shape[-1], moments=(mean, cov), rank=rank)


def expected_with_gaps(old, new, x):
    """The mean of the log density `new` of a partly seen vector, whose empty cells follow `old`."""
    (mean, cov), (new_mean, new_cov) = old.moments, new.moments
    seen = ~np.isnan(x[:, 0])
    gain = cov[:, :, seen] @ np.linalg.inv(cov[:, seen][:, :, seen])
    filled = mean + (gain @ (x.T - mean)[:, seen, None])[..., 0]
    spread = cov - gain @ cov[:, seen]
    return normal_logpdf(filled - new_mean, new_cov) - 0.5 * (np.linalg.inv(new_cov) * spread).sum((1, 2))


def dirichlet(alpha):
    def logp(x):
        full = np.broadcast_to(alpha, (len(x), alpha.shape[-1]))
        return special.gammaln(full.sum(0)) - special.gammaln(full).sum(0) + special.xlogy(full - 1, x).sum(0)

    def rank(x):
        return [stats.beta.cdf(x[0], alpha[0], alpha[1:].sum(0))] * 2

    return Law(logp, lambda rng: rng.dirichlet(alpha[:, 0])[:, None], "simplex", len(alpha), rank=rank)


def multinomial(p):
    def logp(x):
        return special.gammaln(x.sum(0) + 1) - special.gammaln(x + 1).sum(0) + special.xlogy(x, p).sum(0)

    def rank(x):
        return [stats.binom.cdf(x[0] - less, x.sum(0), p[0]) for less in (1, 0)]

    return Law(logp, lambda rng: rng.multinomial(rng.integers(1, 7), p[:, 0])[:, None], "counts", len(p), rank=rank)


def inverse_wishart(df, scale):
    size, spread = len(scale), np.moveaxis(scale, -1, 0)

    def logp(x):
        x = np.moveaxis(x, -1, 0)
        logdets = df * np.linalg.slogdet(spread / 2)[1] - (df + size + 1) * np.linalg.slogdet(x)[1]
        return (logdets - (np.linalg.inv(x) * spread).sum((1, 2))) / 2 - special.multigammaln(df / 2, size)

    def draw(rng):
        return stats.invwishart.rvs(df.item(), spread[0], random_state=rng)[..., None]

    def rank(x):
        return [stats.invgamma.cdf(x[0, 0], (df - size + 1) / 2, scale=scale[0, 0] / 2)] * 2

    return Law(logp, draw, "matrix", size, rank=rank)


def truncated(law, low, high):
    def logp(x):
        # Far out on a grid the mass has no digits left, which must not give a probability over 1.
        share = np.minimum(law.logp(x) - law.log_mass(low, high), np.inf if law.kind == "continuous" else 0.0)
        return np.where((x >= low) & (x <= high), share, -np.inf)

    def draw(rng):
        for _ in range(MOST_REJECTIONS):
            if low <= (x := law.draw(rng)) <= high:
                return x
        raise Untamed

    def log_mass(start, end):
        return law.log_mass(np.maximum(start, low), np.minimum(end, high)) - law.log_mass(low, high)

    def mass(start, end):
        return np.exp(log_mass(start, end))

    support = np.maximum(law.support[0], low), np.minimum(law.support[1], high)
    return Law(logp, draw, law.kind, law.size, support, [*law.kinks, low, high], mass, far_log_mass=log_mass)


def point_or(condition, value, law):
    """Where the point can occur, a density has no say at it."""
    atoms = (value.item(),) if law.kind == "continuous" else ()

    def logp(x):
        return np.where(condition, np.log(x == value), np.where(np.isin(x, atoms), -np.inf, law.logp(x)))

    return replace(
        law,
        logp=logp,
        draw=lambda rng: value if condition.item() else law.draw(rng),
        support=(np.minimum(law.support[0], value), np.maximum(law.support[1], value)),
        kinks=[*law.kinks, *law.support, *atoms],
        mass=lambda low, high: np.where(condition, (low <= value) & (value <= high), law.mass(low, high)),
        atoms=atoms,
        far_log_mass=None,
    )


def either(condition, first, second):
    if first.kind == "point":
        return point_or(condition, *first.atoms, second)

    def chosen(one, other):
        return np.where(condition, one, other)

    return Law(
        lambda x: chosen(first.logp(x), second.logp(x)),
        lambda rng: (first if condition.item() else second).draw(rng),
        first.kind if first.kind == second.kind else "count",
        first.size and second.size and max(first.size, second.size),
        tuple(map(chosen, first.support, second.support)),
        [*first.kinks, *second.kinks],
        lambda low, high: chosen(first.mass(low, high), second.mass(low, high)),
        tuple(chosen(a.T, b.T).T for a, b in zip(first.moments, second.moments)),
        first.rank and (lambda x: list(map(chosen, first.rank(x), second.rank(x)))),
        far_log_mass=lambda low, high: chosen(first.log_mass(low, high), second.log_mass(low, high)),
    )


def ramp(rate):
    """A negative rate gives the mirror image."""
    law = scalar(stats.truncexpon, UNIT, abs(rate), scale=1 / abs(rate))
    rising = replace(law, logp=lambda x: law.logp(1 - x), mass=lambda low, high: law.mass(1 - high, 1 - low))
    return law if (rate > 0).all() else either(rate > 0, law, replace(rising, far_log_mass=None))


LAWS = {
    "Categorical": categorical,
    "Bernoulli": lambda p: categorical(np.stack([1 - p, p])),
    "Binomial": binomial,
    "Multinomial": multinomial,
    "Poisson": lambda rate: scalar(stats.poisson, POSITIVE, rate),
    "Geometric": lambda p: scalar(stats.geom, POSITIVE, p, loc=-1),
    "NegativeBinomial": lambda size, mean: scalar(stats.nbinom, POSITIVE, size, size / (size + mean)),
    "Normal": lambda mean, sd: scalar(stats.norm, REAL, mean, sd),
    "LogNormal": lambda mean, sd: scalar(stats.lognorm, POSITIVE, sd, scale=np.exp(mean)),
    "MvNormal": normal_vector,
    "Exponential": lambda rate: scalar(stats.expon, POSITIVE, scale=1 / rate),
    "Gamma": lambda shape, rate: scalar(stats.gamma, POSITIVE, shape, scale=1 / rate),
    "InverseGamma": lambda shape, scale: scalar(stats.invgamma, POSITIVE, shape, scale=scale),
    "Weibull": lambda shape, scale: scalar(stats.weibull_min, POSITIVE, shape, scale=scale),
    "Beta": lambda a, b: scalar(stats.beta, UNIT, a, b),
    "Dirichlet": dirichlet,
    "InverseWishart": inverse_wishart,
    "Uniform": lambda low, high: scalar(stats.uniform, (low, high), low, high - low, kinks=(low, high)),
    "StudentT": lambda df, loc, scale: scalar(stats.t, REAL, df, loc, scale, peaks=(loc,)),
    "Laplace": lambda loc, scale: scalar(stats.laplace, REAL, loc, scale, kinks=[loc]),
    "VonMises": lambda mean, kappa: scalar(stats.vonmises, (-np.pi, np.pi), kappa, mean),
    "OrderedLogistic": lambda eta, cuts: ordered(special.expit, eta, cuts),
    "OrderedProbit": lambda eta, cuts: ordered(special.ndtr, eta, cuts),
    "Jump": jump,
    "Exactly": lambda value: Law(None, None, "point", atoms=(value,)),
    "Truncated": truncated,
    "Rayleigh": lambda s: scalar(stats.rayleigh, POSITIVE, scale=s),
    "Wald": lambda m, k: scalar(stats.invgauss, POSITIVE, m / k, scale=k),
    "Gumbel": lambda m, s: scalar(stats.gumbel_r, REAL, m, s),
    "Logistic": lambda m, s: scalar(stats.logistic, REAL, m, s, peaks=(m,)),
    "Precise": lambda m, t: scalar(stats.norm, REAL, m, t**-0.5),
    "Power": lambda a: scalar(stats.powerlaw, UNIT, a),
    "Planck": lambda r: scalar(stats.planck, POSITIVE, r),
    "Pareto": lambda a: scalar(stats.pareto, (0.5, np.inf), a, scale=0.5),
    "Bell": lambda m, s: scalar(stats.norm, REAL, m, s),
    "Secant": lambda m, s: scalar(stats.hypsecant, REAL, m, s),
    "Ramp": ramp,
    "Tally": lambda r: scalar(stats.poisson, POSITIVE, r),
}

# What a model must declare to use the last few. The oracle never reads these.
DEFINITIONS = {
    "Rayleigh": "Rayleigh(x | s) on positive = log(x) - 2 * log(s) - x^2 / (2 * s^2)",
    "Wald": "Wald(x | m, k) on positive = log(k / (2 * pi * x^3)) / 2 - k * (x - m)^2 / (2 * m^2 * x)",
    "Gumbel": "Gumbel(x | m, s) on real = -log(s) - (x - m) / s - exp(-(x - m) / s)",
    "Logistic": "Logistic(x | m, s) on real = -(x - m) / s - log(s) - 2 * log(1 + exp(-(x - m) / s))",
    "Precise": "Precise(x | m, t) on real = log(t / (2 * pi)) / 2 - t * (x - m)^2 / 2",
    "Power": "Power(x | a) on unit = log(a) + (a - 1) * log(x)",
    "Planck": "Planck(x | r) on count = log(1 - exp(-r)) - r * x",
    "Pareto": "Pareto(x | a) on positive = log(a) + a * log(0.5) - (a + 1) * log(x) if x >= 0.5 else -inf",
    # These lack their normalising constants.
    "Bell": "Bell(x | m, s) on real = -(x - m)^2 / (2 * s^2)",
    "Secant": "Secant(x | m, s) on real = -log(exp((x - m) / s) + exp((m - x) / s))",
    "Ramp": "Ramp(x | r) on unit = -r * x",
    "Tally": "Tally(x | r) on count = x * log(r) - lgamma(x + 1)",
}
