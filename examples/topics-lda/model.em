# As in the topics example, but each section's proportions are hidden values and not parameters.
dim K = 3
dim N, Section, Word
input section[N] : Section
param vocabulary[K, Word] : simplex
param alpha[K] : positive

for s in Section:
    latent blend[s] ~ Dirichlet(alpha)
for i in N:
    latent   topic[i] ~ Categorical(blend[section[i]])
    observed word[i] ~ Categorical(vocabulary[topic[i]])
