"""Replicate the experiments of Uto and Ueno (2018) and of Linacre, and write docs/papers.md."""
