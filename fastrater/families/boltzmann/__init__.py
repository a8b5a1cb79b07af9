"""A rating scale model with one binary hidden unit per person: Linacre's Boltzmann machine."""
