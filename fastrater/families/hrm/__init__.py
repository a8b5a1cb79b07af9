"""The hierarchical rater model (Patz, Junker, Johnson and Mariano 2002)."""
