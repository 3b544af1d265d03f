dim K = ["<script>alert(1)</script>", "\undefined{x} $x^2_% & #~", "naïve 中文 </math><img src=x>"]
dim N
param w[K] : simplex
param μ[K], mu, 均值, é_1, θ : real
param σ : positive
fix μ["<script>alert(1)</script>"] = 0
fix μ["\undefined{x} $x^2_% & #~"] = 1

for i in N:
    latent   z[i] ~ Categorical(w)
    observed y[i] ~ Normal(μ[z[i]] + mu * (z[i] == "naïve 中文 </math><img src=x>") + 均值 * é_1 + θ^2, σ)
