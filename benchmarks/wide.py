"""Many parameters: emdsl with its defaults, beside scikit-learn or statsmodels with theirs and no penalty.

"Ahead" is emdsl's log-likelihood less the peer's. Times are the best of two, with the model compiled beforehand.
"""

import numpy as np
import workloads
from scipy import sparse, stats
from timing import chosen, heading, row, seconds, summarise

import emdsl

REGRESSION = """
dim N, P
input x[N, P] : real
param a, b[P] : real
{}
for i in N:
    observed y[i] ~ {}
"""
LOGISTIC = REGRESSION.format("", "Bernoulli(sigmoid(a + x[i] @ b))")
POISSON = REGRESSION.format("", "Poisson(exp(a + x[i] @ b))")
LINEAR = REGRESSION.format("param sd : positive", "Normal(a + x[i] @ b, sd)")
SOFTMAX = """
dim N, P, K
input x[N, P] : real
param a[K], b[K, P] : real
for i in N:
    observed y[i] ~ Categorical(softmax(a + b @ x[i]))
"""
TWO_WAY = """
dim N, Worker, Firm
input worker[N] : Worker
input firm[N] : Firm
input x[N] : real
param a[Worker], f[Firm], b : real
param sd : positive
for i in N:
    observed y[i] ~ Normal(a[worker[i]] + f[firm[i]] + b * x[i], sd)
"""


def predictors(rng, rows, width, outcomes=(), correlation=0.0):
    """Neighbouring columns are correlated. Also returns linear predictors with a variance of about 1."""
    x = rng.normal(size=(rows, width))
    for column in range(1, width if correlation else 0):
        x[:, column] = correlation * x[:, column - 1] + (1 - correlation**2) ** 0.5 * x[:, column]
    return x, x @ rng.normal(size=(width, *outcomes)) / width**0.5


def _fitted(text, data, errors=False, **options):
    model = emdsl.loads(text)

    def run():
        fit = model.fit(data, **options)
        if errors:
            fit.stderr()
        return fit

    return run


def _classifier(text, x, y):
    from sklearn.linear_model import LogisticRegression

    def loglik(peer):
        return peer.predict_log_proba(x)[np.arange(len(y)), y].sum()

    return _fitted(text, {"x": x, "y": y}), "scikit-learn", lambda: LogisticRegression(C=np.inf).fit(x, y), loglik


def logistic(rng, rows, width, correlation=0.0):
    x, linear = predictors(rng, rows, width, correlation=correlation)
    return _classifier(LOGISTIC, x, 1 * (rng.logistic(size=rows) < linear))


def softmax(rng, rows, width, outcomes):
    x, linear = predictors(rng, rows, width, (outcomes,))
    return _classifier(SOFTMAX, x, (linear + rng.gumbel(size=linear.shape)).argmax(1))


def with_errors(rng, rows, width, family):
    import statsmodels.api as sm

    x, linear = predictors(rng, rows, width)
    text, y, options = {
        "Logit": (LOGISTIC, 1 * (rng.logistic(size=rows) < linear), {"disp": False}),
        "Poisson": (POISSON, rng.poisson(np.exp(linear)), {"disp": False}),
        "OLS": (LINEAR, linear + rng.normal(size=rows), {}),
    }[family]
    design = sm.add_constant(x)

    def peer():
        found = getattr(sm, family)(y, design).fit(**options)
        return found, found.bse

    return _fitted(text, {"x": x, "y": y}, errors=True), "statsmodels", peer, lambda found: found[0].llf


def mixture(rng, rows, classes, dims):
    from sklearn.mixture import GaussianMixture

    y, _ = workloads.clusters(rng, rows, classes, dims, apart=12.0)
    ours, peer = _fitted(workloads.FULL, {"y": y}, K=classes), GaussianMixture(classes, random_state=0)
    return ours, "scikit-learn", lambda: peer.fit(y), lambda found: found.score(y) * rows


def topics(rng, tokens, docs, words, count):
    from sklearn.decomposition import NMF

    counts = workloads.documents(rng, tokens, docs, words, count)
    peer, cells = NMF(count, solver="mu", beta_loss="kullback-leibler", random_state=0), counts.tocoo()

    def loglik(amounts):
        means = np.einsum("nk,kn->n", amounts[cells.row], peer.components_[:, cells.col])
        return cells.data @ np.log(means / (amounts @ peer.components_.sum(1))[cells.row])

    ours = _fitted(workloads.TOPICS, counts, K=count, cells=("doc", "word"))
    return ours, "scikit-learn", lambda: peer.fit_transform(counts), loglik


def fixed_effects(rng, rows, workers, firms):
    from sklearn.linear_model import LinearRegression
    from sklearn.preprocessing import OneHotEncoder

    worker, firm, x = rng.integers(workers, size=rows), rng.integers(firms, size=rows), rng.normal(size=rows)
    y = rng.normal(size=workers)[worker] + rng.normal(size=firms)[firm] + x + rng.normal(size=rows)

    def peer():
        design = sparse.hstack([OneHotEncoder().fit_transform(np.column_stack([worker, firm])), x[:, None]], "csr")
        return y - LinearRegression().fit(design, y).predict(design)

    ours = _fitted(TWO_WAY, {"worker": worker, "firm": firm, "x": x, "y": y})
    return ours, "scikit-learn", peer, lambda residuals: stats.norm.logpdf(residuals, 0, residuals.std()).sum()


QUICK = {
    "logistic, 1,200 predictors, 20,000 rows": (logistic, 20_000, 1200),
    "logistic, 150 predictors, 30,000 rows, with errors": (with_errors, 30_000, 150, "Logit"),
    "softmax, 60 outcomes, 25 predictors, 20,000 rows": (softmax, 20_000, 25, 60),
    "5 separated normals, D=48, 50,000 rows": (mixture, 50_000, 5, 48),
    "fixed effects, 5,000 by 500, 100,000 rows": (fixed_effects, 100_000, 5000, 500),
}
JOBS = QUICK | {
    "logistic, 20 predictors, 500,000 rows": (logistic, 500_000, 20),
    "logistic, 400 correlated predictors, 50,000 rows": (logistic, 50_000, 400, 0.9),
    "Poisson, 400 predictors, 20,000 rows, with errors": (with_errors, 20_000, 400, "Poisson"),
    "linear, 300 predictors, 50,000 rows, with errors": (with_errors, 50_000, 300, "OLS"),
    "softmax, 10 outcomes, 100 predictors, 100,000 rows": (softmax, 100_000, 100, 10),
    "8 separated normals, D=24, 200,000 rows": (mixture, 200_000, 8, 24),
    "fixed effects, 50,000 by 5,000, 1,000,000 rows": (fixed_effects, 1_000_000, 50_000, 5000),
    "PLSA, 30 topics, 500 by 1,000, 100,000 tokens": (topics, 100_000, 500, 1000, 30),
}


def main():
    heading("job", "emdsl, s", "peer", "its s", "ratio", "ahead")
    ratios = []
    for name, (make, *sizes) in chosen(JOBS, __doc__, QUICK).items():
        run, peer, run_peer, loglik = make(np.random.default_rng(7), *sizes)
        (ours, fit), (theirs, found) = seconds(run, 2), seconds(run_peer, 2)
        ratios.append(theirs / ours)
        ahead = f"{fit.loglik - loglik(found):.1g}" + ("" if fit.converged else ", not converged")
        row(name, f"{ours:.3f}", peer, f"{theirs:.3f}", f"{ratios[-1]:.1f}", ahead)
    summarise(ratios)


if __name__ == "__main__":
    main()
