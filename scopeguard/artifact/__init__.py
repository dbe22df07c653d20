"""The stored form of a scope: its manifest, its tensors and the store."""
