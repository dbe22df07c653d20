"""Compilation of a policy's examples that are not English."""
