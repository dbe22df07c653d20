"""Real and role-played traffic: the benchmark, and the training of the decision heads."""
