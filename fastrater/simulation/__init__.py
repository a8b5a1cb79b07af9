"""Plan a study: simulate ratings, measure parameter recovery, and estimate the cost of using fewer raters."""

from fastrater.simulation.generator import Simulation, sample_scores, simulate

__all__ = ["Simulation", "sample_scores", "simulate"]
