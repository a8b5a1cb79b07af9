"""The fitting workflow: choose the model and settings, build the model data, estimate, and write the results."""
