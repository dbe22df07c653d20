"""Scopes that are checked against a model and unpacked for inference."""
