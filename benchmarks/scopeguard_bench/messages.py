"""Chat messages in OpenAI's format."""

Message = dict[str, str]
Conversation = list[Message]


def create_system_message(text: str) -> Message:
    return {"role": "system", "content": text}


def create_user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def create_assistant_message(text: str) -> Message:
    return {"role": "assistant", "content": text}
