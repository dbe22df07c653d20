"""The tagger that finds allowed and excluded topics in the text of a policy, and its training."""
