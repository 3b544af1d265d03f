# Some hares are easier to trap than others. Those that were never trapped are not in the table.
const days = 6
dim N
param typical : real        # the log odds that a typical hare is trapped on one day
param spread  : positive

for i in N:
    latent   boldness[i] ~ Normal(typical, spread)
    observed caught[i] ~ Binomial(days, sigmoid(boldness[i]))
    given caught[i] > 0
