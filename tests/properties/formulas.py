"""Random expression trees over shared parameters, inputs and latents, to exercise the compiler's algebra."""

import re

from .parts import Scope

# R is real, P positive, U between 0 and 1, and C a condition. None has a kink in a parameter or a continuous latent.
FORMS = {
    "R": [
        "R + R", "R + R", "R - R", "R * R", "R * P", "R / P", "-R", "log(P)", "sin(R)", "cos(R)", "R^2", "P - 1",
        "U * R", "(R + R) / 2", "R if C else R", "C * R", "0.5 * R - 0.25",
    ],
    "P": [
        "P + P", "P * P", "P / P", "1 / P", "sqrt(P)", "exp(R / 2)", "P^2", "P^-0.5", "P^U", "P + R^2", "P + U",
        "sqrt(P^2 + P^2)", "log(1 + exp(R))", "P if C else P", "P^C", "P + C * P", "2 * P", "P * U + 0.5",
    ],
    "U": [
        "1 - U", "U * U", "sigmoid(R)", "normal_cdf(R)", "P / (P + 3)", "1 - exp(-P)", "exp(-P)", "U^2", "sqrt(U)",
        "U if C else U", "0.1 + 0.8 * U", "1 - (1 - U) * (1 - U)", "(U + U) / 2", "U^P",
    ],
    "C": ["not C", "C and C", "C or C"],
}  # fmt: skip
LAW_FORMS = [
    "Normal(R, P)", "Normal(R, P)", "Normal(R, P)", "LogNormal(R, P)", "Poisson(P)", "Poisson(P)", "Exponential(P)",
    "Gamma(1 + P, P)", "Weibull(1 + U, P)", "Bernoulli(U)", "Binomial(5, U)", "Geometric(U)", "Beta(1 + P, 1 + P)",
    "NegativeBinomial(P, P)", "Rayleigh(P)", "Wald(P, P)", "Precise(R, P)", "VonMises(R, P)", "StudentT(3 + P, R, P)",
    "Categorical(softmax([0, R, R]))", "MvNormal([R, R], diag([P, P]))", "MvNormal([R, R], [[0.3 + P, 0.3], [0.3, 1]])",
]  # fmt: skip
DOMAINS = {"R": "real", "P": "positive", "U": "unit"}


class Formulas:
    def __init__(self, scope: Scope, hidden=None):
        """`hidden` has the continuous latents that may be used, by kind."""
        self.scope, self.model, self.hidden = scope.lesser(), scope.model, hidden or {}
        self.used = {kind: [] for kind in DOMAINS}

    def fill(self, form, depth):
        return re.sub(r"\b[RPUC]\b", lambda found: self.draw(found[0], depth), form)

    def draw(self, kind, depth):
        model, scope = self.model, self.scope
        if depth and model.chance(0.25 if kind == "C" else 0.65):
            return f"({self.fill(model.choose(*FORMS[kind]), depth - 1)})"
        if kind == "C":
            tests = [scope.test(choice) for choice in scope.optional if "[" in choice.text]
            return f"({model.choose(*tests) if tests and model.chance(0.7) else scope.column('real') + ' > 0'})"
        if kind in self.hidden and model.chance(0.4):
            return self.hidden[kind]
        if self.used[kind] and model.chance(0.3):
            return model.choose(*self.used[kind])
        self.used[kind].append(scope.column(DOMAINS[kind]) if model.chance(0.3) else scope.table("a", DOMAINS[kind]))
        return self.used[kind][-1]

    def law(self, depth=2):
        return self.fill(self.model.choose(*LAW_FORMS), depth)
