"""Residual statistics of a fit at its point estimates. docs/statistics.md gives the formulas."""
