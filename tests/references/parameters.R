# Writes parameters.json, for tests/inference. Run it in this folder.
suppressMessages({library(lme4); library(sandwich); library(MASS)})
sleep <- read.csv("../../examples/sleep/data.csv")
articles <- read.csv("../../examples/articles/data.csv")

plain <- lm(Reaction ~ Days, sleep)
intercepts <- lmer(Reaction ~ Days + (1 | Subject), sleep, REML = FALSE)
level <- lmer(Reaction ~ 1 + (1 | Subject), sleep, REML = FALSE)
slopes <- lmer(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE)
ends <- confint(profile(intercepts, delta = 0.05))
counts <- glm(art ~ kid5 + ment, poisson, articles, control = list(epsilon = 1e-12))

values <- list(
  profile_tau = ends[".sig01", ], profile_sd = ends[".sigma", ], profile_b = ends["Days", ],
  anova_days = unlist(anova(level, intercepts)[2, c("Chisq", "Df", "Pr(>Chisq)")]),
  anova_intercepts = anova(intercepts, plain)[2, "Chisq"],
  anova_slopes = anova(intercepts, slopes)[2, "Chisq"],
  poisson_z = coef(summary(counts))[, "z value"],
  poisson_p = coef(summary(counts))[, "Pr(>|z|)"],
  poisson_robust = sqrt(diag(sandwich(counts))),
  poisson_clustered = sqrt(diag(vcovCL(counts, ~phd, type = "HC0", cadjust = FALSE))),
  linear_clustered = sqrt(diag(vcovCL(plain, ~Subject, type = "HC0", cadjust = FALSE))),
  overdispersion = 2 * (logLik(glm.nb(art ~ kid5 + ment, articles)) - logLik(counts))
)
lines <- sprintf('  "%s": [%s]', names(values), sapply(values, function(v) paste(sprintf("%.10g", v), collapse = ", ")))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "parameters.json")
