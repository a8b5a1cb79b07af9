"""What is derived from a fit's estimates: tables, predictions, scores, the summary, and the contents of fit.h5."""
