"""The proxy, which guards another OpenAI-compatible server."""
