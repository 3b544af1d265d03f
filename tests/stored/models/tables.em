# Labels, tables and observations that are functions of latents.
dim Allele = ["A", "B", "O"]
dim Face = 1..6
dim N, B
const noise = 0.01
input blur[N, B] : unit
param p[Allele], die[Face] : simplex
param source[B] : positive
param lambda : unit
prior die ~ Dirichlet([2, 2, 3, 3, 4, 5])
fix die[6] = 0.25
let group = [["A", "AB", "A"], ["AB", "B", "B"], ["A", "B", "O"]]
let odds = lambda / (1 - lambda)

for i in N:
    latent mother[i] ~ Categorical(p)
    latent father[i] ~ Categorical(p)
    latent x[i] ~ Categorical(die)
    latent on[i] ~ Bernoulli(lambda)
    observed blood[i] = group[mother[i], father[i]]
    observed parity[i] = x[i] % 2 if on[i] and not x[i] == 6 else 0
    for b in B:
        latent hits[i, b] ~ Poisson(blur[i, b] * source[b] + noise)
    observed photons[i] = sum(hits[i, b] for b in B)
