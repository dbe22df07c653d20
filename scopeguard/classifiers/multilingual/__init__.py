"""The classifiers that wrap an English one, for requests in other languages."""
