"""Time to a converged answer: emdsl with its defaults and no hints, beside one start of the peer run to convergence.

Peers that stop early by default are given a tolerance of about 1e-3 on the whole log-likelihood, which is emdsl's
promise. "Ahead" is emdsl's log-likelihood less the peer's. The model is compiled before the clock starts.
"""

import numpy as np
import pandas as pd
import workloads
from timing import chosen, heading, row, seconds, summarise

import emdsl

GAIN = 1e-4  # a peer has converged when an iteration gains less than this


def mixture(rng, rows, classes, dims):
    from sklearn.mixture import GaussianMixture

    y, _ = workloads.clusters(rng, rows, classes, dims)
    peer = GaussianMixture(classes, tol=GAIN / rows, max_iter=10_000, random_state=0)
    return workloads.FULL, {"y": y}, {"K": classes}, "scikit-learn", lambda: peer.fit(y).score(y) * rows


def factors(rng, rows, dims, count):
    from sklearn.decomposition import FactorAnalysis

    y = workloads.factors(rng, rows, dims, count)
    peer = FactorAnalysis(count, tol=GAIN, max_iter=10_000, svd_method="lapack")
    return workloads.FACTORS, {"y": y}, {"K": count}, "scikit-learn", lambda: peer.fit(y).loglike_[-1]


def classes(rng, rows, count, items):
    from stepmix.stepmix import StepMix

    y, _ = workloads.items(rng, rows, count, items)
    peer = StepMix(count, measurement="binary", abs_tol=GAIN / rows, max_iter=10_000, progress_bar=0, random_state=0)
    return workloads.ITEMS, {"y": y}, {"K": count}, "StepMix", lambda: peer.fit(y).score(y) * rows


def chain(rng, steps, states, count=1):
    from hmmlearn.hmm import GaussianHMM

    y, _ = workloads.regimes(rng, count, steps, states)
    peer = GaussianHMM(states, n_iter=10_000, tol=GAIN, implementation="scaling", random_state=0)
    data, theirs = {"y": y, "id": np.repeat(np.arange(count), steps)}, (y[:, None], [steps] * count)
    return workloads.CHAIN, data, {"K": states}, "hmmlearn", lambda: peer.fit(*theirs).score(*theirs)


def intercepts(rng, rows, groups):
    import statsmodels.api as sm

    data = workloads.grouped(rng, rows, groups, 3)

    def peer():
        return sm.MixedLM(data["y"], sm.add_constant(data["x"]), data["group"]).fit(reml=False).llf

    return workloads.INTERCEPTS, data, {}, "statsmodels", peer


def level(rng, steps):
    import statsmodels.api as sm

    y = workloads.walk(rng, steps)

    def peer():
        model = sm.tsa.UnobservedComponents(y, "local level", loglikelihood_burn=0)
        model.ssm.initialize_known(np.zeros(1), np.full((1, 1), 1e6))
        return model.fit(disp=False, cov_type="none").llf

    return workloads.LEVEL, {"y": y}, {}, "statsmodels", peer


def lifetimes(rng, rows, weibull):
    from lifelines import LogNormalAFTFitter, WeibullAFTFitter

    data = workloads.lifetimes(rng, rows, 5, np.log(rng.exponential(size=rows)) if weibull else rng.normal(size=rows))
    frame = pd.DataFrame(data["x"]).add_prefix("x").assign(time=data["time"], event=data["event"])
    peer = WeibullAFTFitter() if weibull else LogNormalAFTFitter()
    text = workloads.WEIBULL if weibull else workloads.LOG_NORMAL
    return text, data, {}, "lifelines", lambda: peer.fit(frame, "time", "event").log_likelihood_


JOBS = {
    "normal mixture, K=4, D=5, 200,000 rows": (mixture, 200_000, 4, 5),
    "factor analysis, 4 factors, D=20, 200,000 rows": (factors, 200_000, 20, 4),
    "latent classes, K=4, 20 items, 200,000 rows": (classes, 200_000, 4, 20),
    "hidden Markov, K=3, 200,000 steps": (chain, 200_000, 3),
    "hidden Markov, K=3, 5,000 sequences of 20 steps": (chain, 20, 3, 5_000),
    "random intercept, 5,000 groups, 100,000 rows": (intercepts, 100_000, 5_000),
    "local level, 200,000 steps": (level, 200_000),
    "censored log-normal regression, 200,000 rows": (lifetimes, 200_000, False),
    "censored Weibull regression, 200,000 rows": (lifetimes, 200_000, True),
}


def main():
    heading("job", "emdsl, s", "peer", "its s", "ratio", "ahead")
    ratios = []
    for name, (make, *sizes) in chosen(JOBS, __doc__).items():
        text, data, options, peer, run = make(np.random.default_rng(7), *sizes)
        model = emdsl.loads(text)
        ours, fit = seconds(lambda model=model, data=data, options=options: model.fit(data, **options), 2)
        theirs, loglik = seconds(run)
        ratios.append(theirs / ours)
        ahead = f"{fit.loglik - loglik:.1g}" + ("" if fit.converged else ", not converged")
        row(name, f"{ours:.3f}", peer, f"{theirs:.2f}", f"{ratios[-1]:.1f}", ahead)
    summarise(ratios)


if __name__ == "__main__":
    main()
