"""The names of the tensors that serve a policy's languages other than English."""

SCOPE_PROBE = "languages.scope"
ACT_PROBE = "languages.acts"
PRIORITY_PROBE = "languages.priority"
EXAMPLES = "languages.examples"  # the centered embeddings of the allowed examples
CENTER = "languages.center"
REFERENCE = "languages.reference"  # the multilingual encoder's embeddings of the reference texts
HEAD_PREFIX = "languages.head."
NATIVE_WORDS = "languages.native_words"
ENGLISH_WORDS = "languages.english_words"
