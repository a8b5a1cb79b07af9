"""Kernels of the Metropolis-within-Gibbs sampler."""
