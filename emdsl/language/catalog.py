"""The built-in names: what each distribution and function takes, and what it gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emdsl.language.model import Support

# What an argument must be. `limit` and `trials` set the edge of the support; `mean` and `alpha` may be vectors.
Need = Literal[
    "real",
    "positive",
    "rate",
    "unit",
    "limit",
    "trials",
    "mean",
    "alpha",
    "simplex",
    "ordered",
    "covariance",
    "generator",
    "state",
]


@dataclass(frozen=True)
class Family:
    arguments: dict[str, Need]
    support: Support
    rank: int = 0  # of one value

    def signature(self, name: str) -> str:
        return f"{name}({', '.join(self.arguments)})"


FAMILIES = {
    "Categorical": Family({"p": "simplex"}, "label"),
    "Bernoulli": Family({"p": "unit"}, "binary"),
    "Binomial": Family({"n": "trials", "p": "unit"}, "count"),
    "Multinomial": Family({"p": "simplex"}, "count", 1),
    "Poisson": Family({"rate": "rate"}, "count"),
    "Geometric": Family({"p": "unit"}, "count"),
    "NegativeBinomial": Family({"size": "positive", "mean": "rate"}, "count"),
    "Normal": Family({"mean": "real", "sd": "positive"}, "real"),
    "LogNormal": Family({"meanlog": "real", "sdlog": "positive"}, "positive"),
    "MvNormal": Family({"mean": "mean", "cov": "covariance"}, "real", 1),
    "Exponential": Family({"rate": "positive"}, "nonnegative"),
    "Gamma": Family({"shape": "positive", "rate": "positive"}, "positive"),
    "InverseGamma": Family({"shape": "positive", "scale": "positive"}, "positive"),
    "Weibull": Family({"shape": "positive", "scale": "positive"}, "positive"),
    "Beta": Family({"a": "positive", "b": "positive"}, "open_unit"),
    "Dirichlet": Family({"alpha": "alpha"}, "simplex", 1),
    "InverseWishart": Family({"df": "positive", "scale": "covariance"}, "real", 2),
    "Uniform": Family({"low": "limit", "high": "limit"}, "real"),
    "StudentT": Family({"df": "positive", "loc": "real", "scale": "positive"}, "real"),
    "Laplace": Family({"loc": "real", "scale": "positive"}, "real"),
    "VonMises": Family({"mean": "real", "kappa": "rate"}, "real"),
    "OrderedLogistic": Family({"eta": "real", "cuts": "ordered"}, "label"),
    "OrderedProbit": Family({"eta": "real", "cuts": "ordered"}, "label"),
    "Jump": Family({"Q": "generator", "from": "state", "time": "rate", "dead": "state"}, "label"),  # `dead` is optional
}
TRUNCATED = "Truncated(DIST, low, high)"

ELEMENTWISE_FUNCTIONS = ("exp", "log", "sqrt", "abs", "floor", "round", "sin", "cos", "sigmoid", "normal_cdf", "lgamma")
MATRIX_FUNCTIONS = ("transpose", "expm", "generator")
FUNCTIONS = (*ELEMENTWISE_FUNCTIONS, "min", "max", "softmax", "diag", "eye", "stationary", *MATRIX_FUNCTIONS, "sum")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
MATRIX_DOMAINS = ("covariance", "correlation", "orthogonal", "generator")
DOMAINS = ("real", "positive", "unit", "ordered", "simplex", *MATRIX_DOMAINS)
INPUT_KINDS: dict[str, Support] = {
    "real": "real",
    "positive": "nonnegative",
    "unit": "unit",
    "count": "count",
    "binary": "binary",
}
USER_SUPPORTS: dict[str, Support] = {"real": "real", "positive": "positive", "unit": "open_unit", "count": "count"}
DISCRETE_SUPPORTS = ("count", "binary", "label")
