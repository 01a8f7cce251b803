"""`tfdist.plan`: the plan that `fit` would choose, and its cost, without training."""
