# Writes predictions_lme4.json, for tests/inference. Run it in this folder.
suppressMessages({library(lme4); library(survival)})
sleep <- read.csv("../../examples/sleep/data.csv")
lung <- read.csv("../../examples/lung-cancer/data.csv")

slopes <- lmer(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE)
later <- data.frame(Days = c(12, 12, 3), Subject = c(308, 335, 1))
crossed <- lmer(diameter ~ 1 + (1 | plate) + (1 | sample), Penicillin, REML = FALSE)
weibull <- survreg(Surv(time, status) ~ karno, lung)

values <- list(
  slopes_b = fixef(slopes),
  slopes_covariance = VarCorr(slopes)$Subject,
  slopes_sigma = sigma(slopes),
  slopes_fitted = fitted(slopes),
  slopes_later = predict(slopes, later, allow.new.levels = TRUE),
  diameter = Penicillin$diameter,
  plate = as.integer(Penicillin$plate),
  sample = as.integer(Penicillin$sample),
  crossed_params = c(fixef(crossed), as.data.frame(VarCorr(crossed))$sdcor),
  crossed_fitted = fitted(crossed),
  crossed_new_plate = predict(crossed, data.frame(plate = "new", sample = "A"), allow.new.levels = TRUE),
  weibull_params = c(coef(weibull), 1 / weibull$scale),
  weibull_quantiles = predict(weibull, data.frame(karno = 60), type = "quantile", p = c(0.1, 0.5, 0.9))
)
lines <- sprintf('  "%s": [%s]', names(values), sapply(values, function(v) paste(sprintf("%.10g", v), collapse = ", ")))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "predictions_lme4.json")
