"""One EM iteration of emdsl beside the fastest peer's, from the same start, in float64 where the peer can.

An iteration's time is the difference between a long and a short run, divided by their difference in iterations, so
that neither side is charged for reading, checking or compiling. "Gap" is how far apart the two log-likelihoods are
after the short run, for each row.
"""

import functools

import jax
import numpy as np
import torch
import workloads
from timing import chosen, heading, row, seconds, summarise

import emdsl

jax.config.update("jax_enable_x64", True)
torch.set_default_dtype(torch.float64)
SHORT, ROUNDS = 2, 4


def ours(text, data, init, **options):
    model = emdsl.loads(text)

    def run(steps):
        return model.fit(data, init=init, accelerate=False, tol=0, max_iter=steps, **options).loglik

    return run


def pomegranate(build, table):
    """`build` makes the model at its start from the package's distributions, for some number of iterations."""
    from pomegranate import distributions

    tensor = torch.from_numpy(table)

    def run(steps):  # the gap comes from the other peers
        peer = build(distributions, max_iter=steps, check_data=False)
        peer.tol = -np.inf  # which its constructor refuses
        peer.fit(tensor)

    return run


def pomegranate_mixture(family, parameters, w, y, **options):
    from pomegranate.gmm import GeneralMixtureModel

    def build(distributions, **settings):
        make = functools.partial(getattr(distributions, family), check_data=False, **options)
        return GeneralMixtureModel([make(*map(torch.tensor, each)) for each in parameters], torch.tensor(w), **settings)

    return pomegranate(build, y)


def mixture(kind, rows, classes, dims):
    from gmmx import EMFitter, GaussianMixtureModelJax
    from sklearn.mixture import GaussianMixture

    y, mu = workloads.clusters(np.random.default_rng(1), rows, classes, dims)
    w, full = np.full(classes, 1 / classes), kind == "full"
    spread = np.tile(np.eye(dims), (classes, 1, 1)) if full else np.ones((classes, dims))
    shape = "full" if full else "diag"

    def scikit(steps):
        starts = {"weights_init": w, "means_init": mu, "precisions_init": spread, "init_params": "random_from_data"}
        fit = GaussianMixture(classes, covariance_type=shape, tol=0, reg_covar=0, max_iter=steps, **starts).fit(y)
        return fit.score(y) * rows

    with jax.enable_x64(False):  # gmmx works in float32 alone, which favours it
        start = GaussianMixtureModelJax.from_squeezed(*map(jax.numpy.asarray, (mu, spread, w)), shape)
        on_device = jax.numpy.asarray(y)

    def gmmx(steps):
        with jax.enable_x64(False):
            jax.block_until_ready(EMFitter(max_iter=steps, tol=0, reg_covar=0).fit(on_device, start).gmm)

    if kind == "scalar":
        run = ours(workloads.SCALAR, {"y": y[:, 0]}, {"w": w, "mu": mu[:, 0], "var": spread[:, 0]}, K=classes)
    else:
        init = {"w": w, "mu": mu, "cov" if full else "var": spread}
        run = ours(workloads.FULL if full else workloads.DIAGONAL, {"y": y}, init, K=classes)
    in_torch = pomegranate_mixture("Normal", list(zip(mu, spread)), w, y, covariance_type=shape)
    return rows, run, {"scikit-learn": scikit, "gmmx": gmmx, "pomegranate": in_torch}


def items(rows, classes, count):
    from stepmix.stepmix import StepMix

    y, p = workloads.items(np.random.default_rng(2), rows, classes, count)
    w, floats = np.full(classes, 1 / classes), y.astype(float)
    peer = StepMix(classes, measurement="binary", max_iter=1, progress_bar=0, random_state=0)
    seconds(lambda: peer.fit(floats[:1000]))

    def stepmix(steps):
        peer.set_parameters({"weights": w, "measurement": {"pis": p}, "measurement_in": count})
        for _ in range(steps):
            peer._m_step(floats, np.exp(peer._e_step(floats)[1]))
        return peer._e_step(floats)[0] * rows

    peers = {"StepMix": stepmix, "pomegranate": pomegranate_mixture("Bernoulli", list(zip(p)), w, floats)}
    return rows, ours(workloads.ITEMS, {"y": y}, {"w": w, "p": p}, K=classes), peers


def topics(tokens, docs, words, count):
    from sklearn.decomposition import NMF

    rng = np.random.default_rng(3)
    counts = workloads.documents(rng, tokens, docs, words, count)
    theta, phi = rng.dirichlet(np.full(count, 5), docs), rng.dirichlet(np.full(counts.shape[1], 5), count)

    def nmf(steps):  # it updates the two factors in turn, so its iterates are not EM's and no gap is given
        peer = NMF(count, init="custom", solver="mu", beta_loss="kullback-leibler", tol=0, max_iter=steps)
        peer.fit_transform(counts, W=theta * counts.sum(1)[:, None], H=phi.copy())

    run = ours(workloads.TOPICS, counts, {"theta": theta, "phi": phi}, K=count, cells=("doc", "word"))
    return counts.nnz, run, {"scikit-learn": nmf}


def chain(sequences, length, states):
    from dynamax.hidden_markov_model import DiagonalGaussianHMM
    from hmmlearn.hmm import GaussianHMM
    from pomegranate.hmm import DenseHMM

    y, mu = workloads.regimes(np.random.default_rng(4), sequences, length, states)
    start, move = np.full(states, 1 / states), 0.7 * np.eye(states) + 0.3 / states

    def hmmlearn(steps):
        peer = GaussianHMM(states, n_iter=steps, tol=-np.inf, init_params="", covars_prior=0, implementation="scaling")
        peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = start, move, mu[:, None], np.ones((states, 1))
        return peer.fit(y[:, None], [length] * sequences).score(y[:, None], [length] * sequences)

    model, batch = DiagonalGaussianHMM(states, 1), jax.numpy.asarray(y.reshape(sequences, length, 1))
    given = map(jax.numpy.asarray, (start, move, mu[:, None], np.ones((states, 1))))
    names = ("initial_probs", "transition_matrix", "emission_means", "emission_scale_diags")
    first, properties = model.initialize(**dict(zip(names, given)))

    @jax.jit
    def step(params, batch):
        statistics, _ = jax.vmap(functools.partial(model.e_step, params))(batch)
        return model.m_step(params, properties, statistics, model.initialize_m_step_state(params, properties))[0]

    def dynamax(steps):  # it always has weak priors, so no gap is given
        jax.block_until_ready(functools.reduce(lambda params, _: step(params, batch), range(steps), first))

    def dense(distributions, **settings):
        emissions = [distributions.Normal(torch.tensor([m]), torch.ones(1), "diag", check_data=False) for m in mu]
        return DenseHMM(emissions, torch.tensor(move), torch.tensor(start), torch.tensor(start), **settings)

    peers = {"hmmlearn": hmmlearn, "dynamax": dynamax}
    if sequences > 1:  # it takes a chain's steps in Python, so that one long chain costs it seconds for an iteration
        peers["pomegranate"] = pomegranate(dense, y.reshape(sequences, length, 1))
    data = {"y": y, "id": np.repeat(np.arange(sequences), length)}
    run = ours(workloads.CHAIN, data, {"start": start, "move": move, "mu": mu, "var": np.ones(states)}, K=states)
    return len(y), run, peers


JOBS = {
    "scalar normal mixture, K=3, 2,000,000 rows": (mixture, "scalar", 2_000_000, 3, 1),
    "diagonal mixture, K=8, D=16, 200,000 rows": (mixture, "diagonal", 200_000, 8, 16),
    "full mixture, K=4, D=2, 1,000,000 rows": (mixture, "full", 1_000_000, 4, 2),
    "full mixture, K=8, D=8, 200,000 rows": (mixture, "full", 200_000, 8, 8),
    "full mixture, K=6, D=24, 100,000 rows": (mixture, "full", 100_000, 6, 24),
    "full mixture, K=4, D=64, 50,000 rows": (mixture, "full", 50_000, 4, 64),
    "binary items, K=5, 30 items, 200,000 rows": (items, 200_000, 5, 30),
    "PLSA, K=10, 5,000 by 10,000, 1,000,000 tokens": (topics, 1_000_000, 5_000, 10_000, 10),
    "chain, K=2, 1,000,000 steps": (chain, 1, 1_000_000, 2),
    "chain, K=4, 300,000 steps": (chain, 1, 300_000, 4),
    "chain, K=8, 100,000 steps": (chain, 1, 100_000, 8),
    "chain, K=16, 100,000 steps": (chain, 1, 100_000, 16),
    "chains, K=2, 5,000 of 50 steps": (chain, 5_000, 50, 2),
    "chains, K=4, 5,000 of 50 steps": (chain, 5_000, 50, 4),
    "chains, K=16, 2,000 of 50 steps": (chain, 2_000, 50, 16),
}


def per_iteration(runs):
    """By name: seconds, and the log-likelihood after the short run.

    The runs take turns, so that a slow spell of the machine meets them all, and the best of each leaves out compiling.
    """
    times, logliks = {name: [] for name in runs}, {}
    for _ in range(ROUNDS):
        for name, (run, more) in runs.items():
            short, logliks[name] = seconds(functools.partial(run, SHORT))
            times[name].append((short, seconds(functools.partial(run, SHORT + more))[0]))
    return {name: (np.diff(np.min(times[name], 0))[0] / more, logliks[name]) for name, (_, more) in runs.items()}


def main():
    heading("workload", "emdsl, ms", "fastest peer", "its ms", "ratio", "gap")
    ratios = []
    for name, (make, *sizes) in chosen(JOBS, __doc__).items():
        rows, run, peers = make(*sizes)
        timed = per_iteration({"emdsl": (run, 30)} | {peer: (peer_run, 6) for peer, peer_run in peers.items()})
        time, loglik = timed.pop("emdsl")
        fastest = min(timed, key=lambda peer: timed[peer][0])
        gaps = [f"{abs(loglik - theirs) / rows:.0e}" for _, theirs in timed.values() if theirs is not None]
        ratios.append(timed[fastest][0] / time)
        row(
            name, f"{time * 1e3:.1f}", fastest, f"{timed[fastest][0] * 1e3:.0f}", f"{ratios[-1]:.1f}", (gaps or [""])[0]
        )
    summarise(ratios)


if __name__ == "__main__":
    main()
