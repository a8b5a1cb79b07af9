"""Families of models: how each is estimated, used for prediction and simulated. `registry` finds a model's family."""
