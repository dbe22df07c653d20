"""The compiler, which converts a policy to a scope. Inference never imports it."""
