"""Accept STEM, refuse the rest: the MMLU experiment of "Scoping LLMs" (Delcourt et al., 2025)."""
