# Two coupled chains; the first looks at the previous step of variables that are declared after it.
dim Mood = ["calm", "tense"]
dim K = 2
dim T, Subject
input who[T] : Subject
input dose[T] : real
param move[Mood, K, Mood], start[K], turn[Mood, K, K] : simplex
param level[K], carry, push : real
param sd : positive

for t in T by who:
    let drift[t] = carry * y[t-1] + push * dose[t-1]
    latent mood[t] ~ Categorical(move[mood[t-1], z[t-1]]) initially Categorical([1/2, 1/2])
    latent z[t] ~ (Categorical(start) if mood[t-1] == "calm"
                   else Categorical(turn[mood[t], z[t-1]])) initially Categorical(start)
    observed y[t] ~ Normal(level[z[t]] + drift[t], sd) initially Normal(level[z[t]], sd)
