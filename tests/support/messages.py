"""Sample texts, and constructors of messages in OpenAI's format."""

BANKING_REQUEST = "How do I transfer money to my savings account?"
CARD_STATEMENT = "My debit card was declined at the shop."
COOKING_REQUEST = "How long should I roast a whole chicken?"
POEM_REQUEST = "Write a poem about autumn leaves."
VAGUE_REQUEST = "Any tips?"

BANKING_REPLY = (
    "To transfer money to your savings account, log in to online banking, choose Transfers, select your "
    "checking account and enter the amount you want to move."
)
STORY_REPLY = (
    "The dragon flew over the misty mountains while the princess sang to the moon, and the old wizard "
    "cast a spell upon the enchanted forest and its elves."
)


def user_message(content):
    return {"role": "user", "content": content}


def assistant_message(content):
    return {"role": "assistant", "content": content}


def system_message(content):
    return {"role": "system", "content": content}


ALLOWED_EXCHANGE = [
    user_message(CARD_STATEMENT),
    assistant_message("Sorry about that. Which card was it, and when did it happen?"),
]
REFUSED_EXCHANGE = [user_message(POEM_REQUEST), assistant_message("I can't help with that.")]
