"""The estimation algorithms. Each takes the model data and returns a result; none depends on a model's name."""
