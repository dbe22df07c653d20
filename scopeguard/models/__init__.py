"""All knowledge of the internals of transformers: loading, layers, hooks, chat templates and `generate`."""
