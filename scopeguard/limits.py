"""Input size limits. Input that exceeds a limit is refused or raises an error; it is never truncated."""

MAX_MESSAGE_CHARS = 100_000
MAX_CONVERSATION_CHARS = 400_000  # the total of user and assistant turns
MAX_TURNS = 2_000
MAX_EXAMPLES = 10_000
MAX_BACKGROUND = 20_000
MAX_CONSTITUTION_CHARS = 200_000
MAX_FILE_BYTES = 64 * 2**20
