"""Kernels of the low-rank models. Each row of factors is padded with zeros to a multiple of LANE_COUNT."""
