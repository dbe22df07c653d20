"""From a `TrainingSet` to the projection, the classifier, the monitor and the steering vectors."""
