"""Numba kernels, which read and write the caller's arrays. No module here imports the `fastrater` package."""
