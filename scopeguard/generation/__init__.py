"""Guarded generation: guidance, the live monitor and streaming."""
