"""The log-probabilities that requests ask for."""
