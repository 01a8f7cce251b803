"""Many runs at once, each on a device of its own: `fit_many` and `cross_validate`."""
