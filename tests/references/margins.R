# Writes margins.json, for tests/inference. Run it in this folder.
suppressMessages({library(emmeans); library(lme4); library(survival)})
lung <- read.csv("../../examples/lung-cancer/data.csv")
sleep <- read.csv("../../examples/sleep/data.csv")

breaks <- glm(breaks ~ wool * tension, poisson, warpbreaks, control = list(epsilon = 1e-12))
cells <- regrid(ref_grid(breaks))
means <- summary(emmeans(cells, "tension"))
at_a <- summary(emmeans(breaks, "tension", at = list(wool = "A"), type = "response"))
differences <- summary(pairs(emmeans(cells, "tension")), adjust = "none")

mixed <- lmer(Reaction ~ Days + (1 | Subject), sleep, REML = FALSE)
days <- summary(emmeans(mixed, "Days", at = list(Days = c(0, 4, 9)), lmer.df = "asymptotic"))

# The delta method on the logit of the survival function, whose log cumulative hazard is u.
weibull <- survreg(Surv(time, status) ~ karno, lung)
u <- (log(c(10, 100, 365)) - sum(coef(weibull) * c(1, 60))) / weibull$scale
slopes <- cbind(-1 / weibull$scale, -60 / weibull$scale, -u)
survival <- exp(-exp(u))
error <- survival * exp(u) * sqrt(rowSums((slopes %*% vcov(weibull)) * slopes))
reach <- qnorm(0.975) * error / (survival * (1 - survival))
quantiles <- predict(weibull, data.frame(karno = 60), type = "uquantile", p = c(0.1, 0.5, 0.9), se.fit = TRUE)

values <- list(
  breaks = warpbreaks$breaks, wool = as.integer(warpbreaks$wool), tension = as.integer(warpbreaks$tension),
  means = means$rate, means_stderr = means$SE,
  at_a_lower = at_a$asymp.LCL, at_a_upper = at_a$asymp.UCL,
  differences = differences$estimate, differences_stderr = differences$SE, differences_p = differences$p.value,
  days = days$emmean, days_stderr = days$SE, days_lower = days$asymp.LCL,
  survival = survival, survival_stderr = error,
  survival_lower = plogis(qlogis(survival) - reach), survival_upper = plogis(qlogis(survival) + reach),
  quantiles_lower = exp(quantiles$fit - qnorm(0.975) * quantiles$se.fit),
  quantiles_upper = exp(quantiles$fit + qnorm(0.975) * quantiles$se.fit)
)
lines <- sprintf('  "%s": [%s]', names(values), sapply(values, function(v) paste(sprintf("%.10g", v), collapse = ", ")))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "margins.json")
