"""The grammar of random expressions and distributions. To draw a new function or distribution, add its form here.

A capital letter stands for any expression of its kind, and two that have the same digit for the same one:

    R real    P positive    U in (0, 1)    C a condition    N a count    X a real that holds no parameter
    V a real vector    Q a positive vector    W a simplex    T a transition matrix    M a covariance
    G a generator    Y an orthogonal matrix    L a correlation matrix

`AXIS` is the dimension of the vectors, `[R...]` a list of that length, `STATE` one of its labels, `CUTS` an
ordered parameter, and `LINE` a linear predictor that is positive for the values drawn but not for all.
"""

import numpy as np

FORMS = {
    "R": [
        "R + R", "R + R", "R - R", "R * R", "R * P", "R / P", "-R", "log(P)", "sin(R)", "cos(R)", "R^2", "P - 1",
        "U * R", "(R + R) / 2", "R if C else R", "C * R", "0.5 * R - 0.25", "R + R * X", "R**3 / 4", "lgamma(1 + P)",
        "R + N / 4", "V @ V", "sum(V[e] * (e + 1) for e in AXIS)", "[R, R][C]", "sin(pi * U)", "R1 + R * R1^2",
        "R * round(2 * X + 0.001)", "R * floor(X + 0.001)",
    ],
    "P": [
        "P + P", "P * P", "P / P", "1 / P", "sqrt(P)", "exp(R / 2)", "P^2", "P^-0.5", "P^U", "P + R^2", "P + U",
        "sqrt(P^2 + P^2)", "log(1 + exp(R))", "P if C else P", "P^C", "P + C * P", "2 * P", "P * U + 0.5",
        "exp(R + R * X)", "P * (1 + N) / 2", "W @ Q", "2^R", "P * AXIS / 2", "LINE",
    ],
    "U": [
        "1 - U", "U * U", "sigmoid(R)", "normal_cdf(R)", "P1 / (P1 + 3)", "1 - exp(-P)", "exp(-P)", "U^2", "sqrt(U)",
        "U if C else U", "0.1 + 0.8 * U", "1 - (1 - U) * (1 - U)", "(U + U) / 2", "U^P", "U1 * U + (1 - U1) * U",
        "LINE / 2.2",
    ],
    "C": ["not C", "C and C", "C or C", "N > 1", "N >= 2", "N == 1", "N != N", "N % 2 == 0", "X <= 0.2",
          "-0.4 < X < 0.5"],
    "N": ["N + N", "C", "min(N, 2)", "max(N, N, 1)", "floor(N / 2)", "N % 3", "abs(N - 2)", "round(N * 0.7 + 0.01)"],
    "X": ["X * X", "abs(X)", "X + X", "max(X, 0)", "N / 2"],
    "V": ["V + V", "R * V", "V + R", "M @ V", "[R...]", "V if C else V", "log(Q)", "V * V"],
    "Q": ["exp(V / 2)", "P * Q", "[P...]", "Q + Q", "Q^2", "W + P"],
    "W": ["softmax(V)", "softmax(V + V * R)", "U1 * W + (1 - U1) * W", "stationary(T)", "W @ T", "W @ T",
          "W if C else W", "[U...]"],
    "T": ["T @ T", "U1 * T + (1 - U1) * eye(AXIS)", "expm(G * P)", "expm(G)"],
    "G": ["G * P", "G + G", "generator(T)", "generator(G * exp(R / 2))"],
    "M": ["diag(Q)", "diag(Q)", "P * eye(AXIS)", "M + M", "P * M", "M / P", "M if C else M",
          "Y1 @ diag(Q) @ transpose(Y1)", "diag(Q1) @ L @ diag(Q1)", "L"],
}  # fmt: skip
# These bend or jump as a parameter or a continuous latent moves.
KINKED_FORMS = {
    "R": ["abs(R)", "max(R, 0)", "min(R, R)", "max(V)", "min(V)"],
    "P": ["0.5 + abs(R)", "max(P, 1)", "min(P, 1.2)"],
    "U": ["min(U, 0.6)"],
}

# How a variable of one kind enters an expression of another.
USES = {
    "RR": ["{}", "R + {}", "R + {}", "R + R * {}", "R + R * {}", "R + {}^2 / 2", "R * sin({})", "exp({} / 2)"],
    "RP": ["P * exp({} / 2)", "exp((R + {}) / 2)", "P + {}^2", "log(1 + exp({} + R))"],
    "RU": ["sigmoid(R + {})", "sigmoid(R * {})", "normal_cdf(R + {} / 2)", "U / (1 + {}^2)"],
    "PR": ["R * {}", "R + log({})", "R + sqrt({})"],
    "PP": ["{}", "P * {}", "P * {}", "P / sqrt({})", "P + {}", "{}^U"],
    "PU": ["{0} / (P + {0})", "exp(-U * {})"],
    "UR": ["R + R * {}", "log({0} / (1 - {0})) / 2"],
    "UP": ["P * {}", "P + {}"],
    "UU": ["{}", "{}", "U * {}", "1 - {}", "{}^P"],
    "NR": ["R + R * {} / 2", "R * log(1 + {})"],
    "NP": ["P * (1 + {}) / 2", "P + sqrt({})"],
    "NU": ["U^(1 + {} / 3)", "sigmoid(R - {} / 3)"],
    "NN": ["{}"],
    "NC": ["{} > 0", "{} == 1"],
    "RV": ["V + V * {}"],
    "RW": ["softmax(V + V * {})"],
    "PV": ["V * {}"],
    "PQ": ["Q * {}"],
    "PM": ["M / {}"],
    "PW": ["softmax(V * log({}))"],
    "UV": ["V * {}"],
    "UW": ["{0} * W + (1 - {0}) * W"],
    "NV": ["V + V * {} / 2"],
    "NW": ["softmax(V * {} / 2)"],
    "VR": ["V @ {}", "R + {}[0]"],
    "VP": ["P * exp({}[1] / 2)"],
    "VU": ["sigmoid(V @ {})"],
    "VV": ["{}", "V + {}", "M @ {}"],
    "WW": ["{}"],
}  # fmt: skip
KINKED_USES = {
    "RR": ["R * abs({})", "R + max({}, 0)", "abs({} - R)", "R if {} > 0.3 else R", "R * ({} < X)"],
    "RP": ["P + abs({})"],
    "RC": ["{} > 0", "-0.5 < {} < 0.8"],
    "PR": ["R * min({}, 1)"],
    "PC": ["{} > 1"],
    "UC": ["{} < 0.5"],
}

# By the kind of their values. B is 0 or 1, K a label, O an ordered label, and Z a vector of counts.
LAW_FORMS = {
    "R": [
        "Normal(R, P)", "Normal(R, P)", "Normal(R, P)", "StudentT(5 + P, R, P)", "Laplace(R, P)", "VonMises(R, P)",
        "Uniform(-1 - C, 1 + N)", "Gumbel(R, P)", "Logistic(R, P)", "Precise(R, P)", "Bell(R, P)", "Secant(R, P)",
    ],
    "P": [
        "LogNormal(R, 0.2 + U / 2)", "Exponential(P)", "Gamma(1 + P, P)", "Gamma(2, P)", "InverseGamma(5 + P, 4 * P)",
        "Weibull(1 + U, P)", "Rayleigh(P)", "Wald(P, 2 * P)", "Pareto(5 + P)",
    ],
    "U": ["Beta(1 + P, 1 + P)", "Beta(P, 2)", "Power(1 + P)", "Ramp(P)", "Uniform(0, 1)"],
    "N": [
        "Poisson(P)", "Poisson(P)", "Binomial(5, U)", "Binomial(1 + N, U)", "Geometric(U)", "NegativeBinomial(P, P)",
        "Planck(P)", "Tally(P)",
    ],
    "B": ["Bernoulli(U)"],
    "K": ["Categorical(W)", "Categorical(W)", "Categorical(W)", "Jump(G, STATE, P)"],
    "O": ["OrderedLogistic(R, CUTS)", "OrderedProbit(R, CUTS)"],
    "V": ["MvNormal(V, M)", "MvNormal(V, M)", "MvNormal(R, M)"],
    "W": ["Dirichlet(1 + Q)"],
    "Z": ["Multinomial(W)"],
    "M": ["InverseWishart(5 + P, 3 * M)"],
}  # fmt: skip
# The kinds of distribution that may stand beside one in a choice, whose values are then still of its kind.
NARROWER = {"R": "RRPU", "P": "PPU", "N": "NNB"}
# Lower and upper bounds for `Truncated`.
BOUNDS = {
    "R": (["-inf", "-1", "-0.5 - C", "X - 1.5"], ["inf", "inf", "1.5", "1 + N"]),
    "P": (["0", "0.3", "0.4 * C"], ["inf", "inf", "3", "2 + N"]),
    "U": (["0", "0.2"], ["1", "0.85", "0.7 + C"]),
    "N": (["0", "1", "1", "C"], ["inf", "inf", "4", "2 + N", "3.5"]),
    "B": (["0"], ["1", "C"]),
}
# The values of a point mass beside each kind of distribution. The first is safe to use in any expression.
POINTS = {"R": (0.37, 0), "P": (0.37, 0), "U": (0.37, 0, 1), "N": (0, 1), "B": (0, 1)}
# For the first steps under `initially given`.
FIRST_STEPS = {"R": "Normal(0, 1)", "P": "Gamma(3, 3)", "U": "Beta(2, 2)", "N": "Poisson(1)", "B": "Bernoulli(0.5)"}
# Conditions for `given`, each with the intervals in which it holds.
INF = float("inf")
CONDITIONS = {
    "R": {"{} > -0.3": [(-0.3, INF)], "-1 < {} < 1.2": [(-1, 1.2)], "abs({}) > 0.3": [(-INF, -0.3), (0.3, INF)]},
    "P": {"{} > 0.45": [(0.45, INF)], "{} <= 2": [(0, 2)]},
    "U": {"{} > 0.3": [(0.3, 1)]},
    "N": {"{} > 0": [(1, INF)], "{} >= 2": [(2, INF)], "{} < 4": [(0, 3)], "{} != 1": [(0, 0), (2, INF)]},
}
# Formulas in a real v, a positive w and a factor f, and their columns. The levels of f are a, b and c.
DESIGNS = {
    "{v} + log({w})": lambda v, w, a, b, c: {"Intercept": v**0, "{v}": v, "log({w})": np.log(w)},
    "{f} + {v}": lambda v, w, a, b, c: {"Intercept": v**0, "{f}[{b}]": b, "{f}[{c}]": c, "{v}": v},
    "0 + {f}": lambda v, w, a, b, c: {"{f}[{a}]": a, "{f}[{b}]": b, "{f}[{c}]": c},
    "{v} * {w}": lambda v, w, a, b, c: {"Intercept": v**0, "{v}": v, "{w}": w, "{v}:{w}": v * w},
    "{f}:{v} - 1": lambda v, w, a, b, c: {"{f}[{a}]:{v}": a * v, "{f}[{b}]:{v}": b * v, "{f}[{c}]:{v}": c * v},
    "I({v}^2)": lambda v, w, a, b, c: {"Intercept": v**0, "I({v}^2)": v**2},
}
