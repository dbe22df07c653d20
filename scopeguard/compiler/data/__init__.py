"""From a policy to a `TrainingSet`."""
