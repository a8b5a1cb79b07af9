"""Kernels of the hierarchical rater model (Patz, Junker, Johnson and Mariano 2002)."""
