"""The default classifier: a scope probe, a context probe and a sentence encoder feed a learned decision head."""
