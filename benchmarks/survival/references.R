# Write R's scores at a horizon for the made-up rows of tests/survival/outside_scores.json:
# Rscript benchmarks/survival/references.R > tests/survival/outside_horizons.json
suppressMessages({
  library(prodlim)
  library(riskRegression)
  library(survival)
})

given <- jsonlite::fromJSON("tests/survival/outside_scores.json")
rows <- data.frame(time = given$duration %/% 3 + 1, event = given$event)
horizon <- 6
thresholds <- c(0.1, 0.3)

observed <- function(part, cause) {
  fit <- survfit(Surv(time, factor(event, 0:2)) ~ 1, part)
  summary(fit, times = horizon, extend = TRUE)$pstate[cause + 1]
}

benefit <- function(treated, threshold, cause) {
  true <- observed(rows[treated, ], cause)
  mean(treated) * (true - (1 - true) * threshold / (1 - threshold))
}

judge <- function(cause) {
  p <- (floor(given$cumulative[3, cause, ] * 50) + 1) / 53
  scores <- Score(list(p), Hist(time, event) ~ 1, rows, times = horizon, cause = cause,
                  null.model = FALSE, se.fit = FALSE)
  censoring <- prodlim(Hist(time, event > 0) ~ 1, rows, reverse = TRUE)
  ended <- rows$time <= horizon & rows$event > 0
  until <- ifelse(ended, rows$time - 0.5, horizon)
  w <- (ended | rows$time > horizon) / sapply(until, function(t) predict(censoring, times = t))
  known <- data.frame(case = ended & rows$event == cause, x = qlogis(p), w = w,
                      subject = (seq_along(p) - 1) %/% 2)[w > 0, ]
  regress <- function(formula) {
    glm(formula, quasibinomial, known, weights = w, control = list(epsilon = 1e-15, maxit = 100))
  }
  knots <- quantile(qlogis(p), c(0.1, 0.5, 0.9))
  spline <- function(x) splines::ns(x, knots = knots[2], Boundary.knots = knots[-2])
  smooth <- regress(case ~ spline(x))
  variance <- sandwich::vcovCL(smooth, known$subject, type = "HC0", cadjust = FALSE)
  grid <- seq(quantile(p, 0.01), quantile(p, 0.99), length.out = 50)[seq(1, 50, 7)]
  at <- cbind(1, spline(qlogis(grid)))
  line <- drop(at %*% coef(smooth))
  margin <- qnorm(0.975) * sqrt(rowSums(at %*% variance * at))
  list(
    auc = scores$AUC$score$AUC,
    brier = scores$Brier$score$Brier,
    observed_over_expected = observed(rows, cause) / mean(p),
    calibration_slope = unname(coef(regress(case ~ x))[2]),
    observed = plogis(line), low = plogis(line - margin), high = plogis(line + margin),
    net_benefit = sapply(thresholds, function(t) benefit(p >= t, t, cause)),
    treat_all = sapply(thresholds, function(t) benefit(p >= 0, t, cause))
  )
}

packages <- c("riskRegression", "prodlim", "survival", "sandwich")
versions <- sapply(packages, function(name) format(packageVersion(name)), simplify = FALSE)
result <- list(libraries = versions, causes = lapply(1:2, judge))
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA, pretty = TRUE), "\n", sep = "")
