"""Request classifiers: the interface, and one package for each type."""
