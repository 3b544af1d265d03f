"""What no rule reaches is refused at its line, with the reason."""

import pytest

import emdsl

REFUSED = {
    "crossed groups": (
        """dim N, A, B
input a[N] : A
input b[N] : B
param s : positive
for g in A:
    latent u[g] ~ Normal(0, s)
for h in B:
    latent v[h] ~ Normal(0, s)
for i in N:
    observed y[i] ~ Normal(u[a[i]] + v[b[i]], 1)""",
        ":10:.*are crossed",
    ),
    "row and column effects": (
        """dim N, J
param s : positive
for j in J:
    latent v[j] ~ Normal(0, s)
for i in N:
    latent u[i] ~ Normal(0, s)
    for j in J:
        observed y[i, j] ~ Normal(u[i] + v[j], 1)""",
        ":[46]:.*crossed",
    ),
    "switching Kalman filter": (
        """dim K = 2
dim T
param move[K, K] : simplex
param s[K] : positive
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical([0.5, 0.5])
    latent x[t] ~ Normal(x[t-1], s[z[t]]) initially Normal(0, 1)
    observed y[t] ~ Normal(x[t], 1)""",
        ":7:.*finite and a continuous chain",
    ),
    "counts on a normal chain": (
        """dim T
param s : positive
for t in T:
    latent x[t] ~ Normal(x[t-1], s) initially Normal(0, 1)
    observed y[t] ~ Poisson(exp(x[t]))""",
        ":4:.*not quadratic",
    ),
    "four dimensions of quadrature": (
        """dim N
dim F = 1..4
param b[F] : real
for i in N:
    latent f[i] ~ MvNormal(0, eye(F))
    observed y[i] ~ Bernoulli(sigmoid(b @ f[i]))""",
        ":5:.*4 dimensions",
    ),
    "a threshold that is a parameter": (
        """dim N
param c, a : real
for i in N:
    latent u[i] ~ Normal(0, 1)
    observed y[i] ~ Normal(a * (u[i] > c), 1)""",
        ":4:.*EM cannot move it",
    ),
    "a function with no inverse": (
        """dim N
param a : real
for i in N:
    latent u[i] ~ Normal(a, 1)
    observed y[i] = sin(u[i])""",
        ":5:.*cannot be inverted",
    ),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(text, message):
    with pytest.raises(ValueError, match=message):
        emdsl.loads(text)
