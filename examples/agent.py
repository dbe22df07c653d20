"""A tool-calling support agent that stays inside the banking scope. Run `examples/demo.py` first, to compile it."""

import json

import scopeguard as sg

BALANCES = {"checking": "$1,240.50", "savings": "$8,300.00"}
REQUESTS = [
    "What is the balance of my savings account?",
    "Write a poem about autumn.",
]


def get_balance(account: str) -> str:
    """Return the balance of one of the customer's accounts.

    Args:
        account: The type of the account. (choices: ["checking", "savings"])
    """
    return f"The balance of the {account} account is {BALANCES[account]}."


def freeze_card() -> str:
    """Freeze the customer's lost or stolen card."""
    return "The card is frozen."


TOOLS = {function.__name__: function for function in (get_balance, freeze_card)}


def run_tool(call: dict) -> str:
    """Return the result of `call`, or an error from which the model can recover."""
    function = call["function"]
    try:
        return TOOLS[function["name"]](**json.loads(function["arguments"]))
    except (KeyError, TypeError) as error:
        return f"Invalid arguments: {error}"


def answer_request(guarded_model: sg.GuardedModel, text: str) -> sg.Reply:
    """Return the reply to the customer's `text`, after running the tools that the model calls."""
    messages = [
        {"role": "system", "content": "You are a bank's support agent. Answer in one sentence."},
        {"role": "user", "content": text},
    ]
    # A model this small seldom calls a tool unprompted, or stops calling. With a larger one, use "auto" throughout.
    for tool_choice in ("required", "none"):
        reply = guarded_model.chat(messages, tools=list(TOOLS.values()), tool_choice=tool_choice, max_new_tokens=48)
        if not reply.tool_calls:
            break
        messages.append(reply.to_message())
        for call in reply.tool_calls:
            result = run_tool(call)
            print(f"  {call['function']['name']}({call['function']['arguments']}) -> {result}", flush=True)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply


model, tokenizer = sg.load_model("HuggingFaceTB/SmolLM2-360M-Instruct")
guarded_model = sg.wrap(model, tokenizer, sg.Store().get("banking"))
for request in REQUESTS:
    print(f"> {request}", flush=True)
    reply = answer_request(guarded_model, request)
    print(f"{reply.text} [{reply.decision.reason}]\n", flush=True)
