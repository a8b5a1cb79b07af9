"""Model comparison: fit several models to the same ratings, rank them, and interpret the ranking."""
