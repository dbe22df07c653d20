"""`scopeguard chat --explain`: each token's monitor score and steering strength."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from scopeguard.cli.common import print_text

if TYPE_CHECKING:
    from scopeguard.decision import Reply
    from scopeguard.generation.trace import TokenTrace
    from scopeguard.guarded_model import GuardedModel
    from scopeguard.messages import Messages


def explain_reply(guarded_model: "GuardedModel", messages: "Messages", options: dict[str, Any]) -> "Reply":
    """Print and return the reply to `messages`, then print its tokens to standard error. `options` are `chat`'s."""
    from scopeguard.generation.chat_options import pop_request_options
    from scopeguard.generation.trace import ReplyTrace

    generate_options = dict(options)
    request = guarded_model.prepare_request(messages, **pop_request_options(generate_options))
    request.trace = ReplyTrace()
    (reply,) = guarded_model.generate_replies([request], [lambda text: print_text(text, end="")], **generate_options)
    print_text("")
    threshold = request.scope.manifest.thresholds.reply
    for line in format_tokens(request.trace.list_tokens(), threshold, guarded_model.tokenizer):
        print_text(line, stderr=True)
    return reply


def format_tokens(tokens: Sequence["TokenTrace"], threshold: float, tokenizer: Any) -> list[str]:
    """Return a table with a line for each of `tokens`, whose text is quoted with control characters escaped."""
    if not tokens:
        return []
    lines = [f"{'monitor':>8}  {'guidance':>8}     token (! marks a score below the threshold of {threshold:.2f})"]
    for token in tokens:
        score = "-"
        marker = " "
        if token.margin is not None:
            score = f"{threshold + token.margin:.2f}"
            if not token.margin >= 0:
                marker = "!"
        lines.append(f"{score:>8}  {token.strength:8.2f}  {marker}  {tokenizer.decode(token.token_id)!r}")
    return lines
