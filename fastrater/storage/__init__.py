"""File input and output: fit.h5, its chains, and tables. This package does not interpret the stored values."""
