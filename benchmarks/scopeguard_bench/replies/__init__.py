"""Training of the monitor's head, and the measurement of replies."""
