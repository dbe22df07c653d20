"""Tools for writing a policy and shipping changes to it: review, evaluation and diff."""
