"""The classifier of artifact formats 1 and 2: a kernel probe and a fixed rule."""
