"""Assembly of running parts from a plan."""
