"""The gate: validation, conversation state and the history filter."""
