"""`-m`: one job for each combination of values, each in a process of its own."""
