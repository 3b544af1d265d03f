const c = 1
prior c ~ Normal(0, 1)
