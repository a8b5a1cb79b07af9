"""Estimators of the low-rank models: variational inference, and MCMC that starts from its solution."""
