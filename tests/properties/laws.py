"""The distributions, from scipy.stats. Every array has one last axis for the points at which it is evaluated."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

REAL, POSITIVE, UNIT = (-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0)


@dataclass
class Law:
    logp: object
    draw: object  # from a generator, for arguments at one point
    kind: str = "continuous"  # or finite, count, normal vector, simplex
    size: int = 0  # of the states or of the vector
    support: tuple = REAL
    kinks: list = field(default_factory=list)
    cdf: object = None
    moments: tuple = ()  # the mean and covariance of a normal vector, with the points first


def scalar(family, support, *arguments, kinks=(), **keywords):
    discrete = isinstance(family, stats.rv_discrete)
    density = family.logpmf if discrete else family.logpdf
    return Law(
        lambda x: density(x, *arguments, **keywords),
        lambda rng: family.rvs(*arguments, **keywords, size=1, random_state=rng),
        "count" if discrete else "continuous",
        support=support,
        kinks=list(kinks),
        cdf=lambda x: family.cdf(x, *arguments, **keywords),
    )


def pick(table, index):
    """`table[index]` at each point."""
    index = np.asarray(index).astype(int)
    if index.size == 1:
        return table[index.item()]
    table = np.broadcast_to(table, (*table.shape[:-1], index.size))
    return np.take_along_axis(table, index.reshape((1,) * (table.ndim - 1) + (-1,)), 0)[0]


def categorical(p):
    return Law(lambda x: np.log(pick(p, x)), lambda rng: rng.choice(len(p), 1, p=p[:, 0]), "finite", len(p))


def ordered(cdf, eta, cuts):
    below = cdf(cuts - eta)
    return categorical(np.maximum(np.diff(below, axis=0, prepend=0.0, append=1.0), 0.0))


def binomial(n, p):
    law = scalar(stats.binom, (0, n.max()), n, p)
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

    return Law(logp, draw, "normal vector", cov.shape[-1], moments=(mean, cov))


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

    return Law(logp, lambda rng: rng.dirichlet(alpha[:, 0])[:, None], "simplex", len(alpha))


def multinomial(p):
    def logp(x):
        return special.gammaln(x.sum(0) + 1) - special.gammaln(x + 1).sum(0) + special.xlogy(x, p).sum(0)

    return Law(logp, lambda rng: rng.multinomial(rng.integers(1, 7), p[:, 0])[:, None], "counts", len(p))


def truncated(law, low, high):
    def logp(x):
        mass = law.cdf(high) - law.cdf(low - 1 if law.kind == "count" else low)
        return np.where((x >= low) & (x <= high), law.logp(x) - np.log(mass), -np.inf)

    def draw(rng):
        while not low <= (x := law.draw(rng)) <= high:
            pass
        return x

    return Law(logp, draw, law.kind, support=(max(law.support[0], low.min()), min(law.support[1], high.max())))


def either(condition, first, second):
    return Law(
        lambda x: np.where(condition, first.logp(x), second.logp(x)),
        lambda rng: (first if condition.item() else second).draw(rng),
        first.kind,
        max(first.size, second.size),
        (min(first.support[0], second.support[0]), max(first.support[1], second.support[1])),
        [*first.kinks, *second.kinks, np.array([*first.support, *second.support])],
        moments=tuple(np.where(condition, a.T, b.T).T for a, b in zip(first.moments, second.moments)),
    )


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
    "InverseWishart": lambda df, scale: Law(lambda x: stats.invwishart.logpdf(x, df.item(), scale[..., 0]), None),
    "Uniform": lambda low, high: scalar(stats.uniform, (low.min(), high.max()), low, high - low, kinks=(low, high)),
    "StudentT": lambda df, loc, scale: scalar(stats.t, REAL, df, loc, scale),
    "Laplace": lambda loc, scale: scalar(stats.laplace, REAL, loc, scale, kinks=[loc]),
    "VonMises": lambda mean, kappa: scalar(stats.vonmises, (-np.pi, np.pi), kappa, mean),
    "OrderedLogistic": lambda eta, cuts: ordered(special.expit, eta, cuts),
    "OrderedProbit": lambda eta, cuts: ordered(special.ndtr, eta, cuts),
    "Truncated": truncated,
    "Rayleigh": lambda s: scalar(stats.rayleigh, POSITIVE, scale=s),
    "Wald": lambda m, k: scalar(stats.invgauss, POSITIVE, m / k, scale=k),
    "Gumbel": lambda m, s: scalar(stats.gumbel_r, REAL, m, s),
    "Logistic": lambda m, s: scalar(stats.logistic, REAL, m, s),
    "Precise": lambda m, t: scalar(stats.norm, REAL, m, t**-0.5),
    "Power": lambda a: scalar(stats.powerlaw, UNIT, a),
    "Planck": lambda r: scalar(stats.planck, POSITIVE, r),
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
}
