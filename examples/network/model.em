# Each character is in one of K circles, which set the chance that two characters meet.
# A pair is listed once, so only the upper triangle of `meet` is used.
dim K = 4
dim Pair, Character
input a[Pair], b[Pair] : Character
param share[K]   : simplex
param meet[K, K] : unit
fix meet = [[free, free, free, free], [0, free, free, free], [0, 0, free, free], [0, 0, 0, free]]

for c in Character:
    latent circle[c] ~ Categorical(share)
for e in Pair:
    observed link[e] ~ Bernoulli(meet[min(circle[a[e]], circle[b[e]]), max(circle[a[e]], circle[b[e]])])
