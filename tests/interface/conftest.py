import numpy as np
import pytest

import emdsl
from emdsl.cli.main import main

MODELS = {
    "mixture": """
dim K = 2
dim N
param w[K]  : simplex
param mu[K] : real
param sd[K] : positive
let gap = mu[1] - mu[0]

for i in N:
    latent   z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sd[z[i]])
""",
    "vectors": """
dim K = 2
dim N, D
param w[K]     : simplex
param mu[K, D] : real
param sd       : positive

for i in N:
    latent z[i] ~ Categorical(w)
    for j in D:
        observed y[i, j] ~ Normal(mu[z[i], j], sd)
""",
    "raters": """
dim Truth = ["well", "ill"]
dim N, Slide, Rating
input slide[N] : Slide
param w[Truth]             : simplex
param says[Truth, Rating] : simplex

for s in Slide:
    latent truth[s] ~ Categorical(w)

for i in N:
    observed rating[i] ~ Categorical(says[truth[slide[i]]])
""",
    "line": """
const scale = 1
dim N
input x[N] : real
param a, b : real
param sd   : positive

for i in N:
    observed y[i] ~ Normal(a + scale * b * x[i], sd)
""",
    "intercepts": """
dim N, G
input group[N] : G
param mu       : real
param tau, sd  : positive

for g in G:
    latent u[g] ~ Normal(mu, tau)

for i in N:
    observed y[i] ~ Normal(u[group[i]], sd)
""",
    "chain": """
dim K = 2
dim T, S
input subject[T] : S
param start[K], move[K, K] : simplex
param rate[K] : positive

for t in T by subject:
    latent   z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Poisson(rate[z[t]])
""",
}


@pytest.fixture(scope="package", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMDSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def model():
    return lambda name: emdsl.loads(MODELS[name])


@pytest.fixture
def heights():
    rng = np.random.default_rng(0)
    return {"y": rng.permutation(np.concatenate([rng.normal(0, 1, 60), rng.normal(5, 1.5, 140)]))}


@pytest.fixture
def mixture_fit(model, heights):
    return model("mixture").fit(heights, restarts=2)


@pytest.fixture
def folder(tmp_path, monkeypatch, heights):
    """The working folder, with every model and `data.csv`."""
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        (tmp_path / f"{name}.em").write_text(text)
    rows = (f"{at:03},{value!r}\n" for at, value in enumerate(heights["y"].tolist()))
    (tmp_path / "data.csv").write_text("id,y\n" + "".join(rows))
    return tmp_path


@pytest.fixture
def run(folder, capsys):
    """Run `emdsl` with these words, check its exit status, and give what it printed."""

    def run(words, status=0):
        found = main(words.split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
