"""The Policy model, and the readers of policy files and prompt files."""
