# Each of six samples of penicillin was tried on each of 24 plates, so the effects of the two are crossed.
# They share one joint normal q, which is the exact posterior here.
dim N, Plate, Sample
input plate[N]  : Plate
input sample[N] : Sample
param typical : real
param sd_plate, sd_sample, noise : positive

for p in Plate:
    latent on_plate[p] ~ Normal(0, sd_plate)
for s in Sample:
    latent potency[s] ~ Normal(0, sd_sample)
for i in N:
    observed diameter[i] ~ Normal(typical + on_plate[plate[i]] + potency[sample[i]], noise)
