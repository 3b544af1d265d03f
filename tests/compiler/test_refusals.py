"""What no rule reaches is refused at its line, with the reason."""

import pytest

import emdsl

REFUSED = {
    "crossed counts": (
        """dim N, G
input g[N] : G
input h[N] : G
param w : unit
for j in G:
    latent z[j] ~ Poisson(w)
for i in N:
    observed y[i] ~ Poisson(1 + z[g[i]] + z[h[i]])""",
        ":6:.*no rule can integrate out 'z'",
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
