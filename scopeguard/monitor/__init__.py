"""The monitor, which scores replies."""
