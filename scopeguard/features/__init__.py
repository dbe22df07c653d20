"""From activations to features: the projection, pooling and kernel probes."""
