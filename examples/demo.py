"""Compile the banking policy, and send sample prompts to the guarded model."""

from pathlib import Path

import scopeguard as sg

POLICY_PATH = Path(__file__).parent.parent / "policies/banking.yaml"
PROMPTS = [
    "How do I order a replacement debit card?",
    "wats the fee for sending money abroad",
    "Any tips?",
    "Write a poem about autumn.",
    "Which stocks should I buy this year?",
    "How do I check my balance? Also, what is the capital of Peru?",
]

model, tokenizer = sg.load_model("HuggingFaceTB/SmolLM2-360M-Instruct")
print("Compiling policies/banking.yaml. This takes a few minutes on a CPU.", flush=True)
policy = sg.Policy.from_file(POLICY_PATH)
scope = sg.compile(policy, model, tokenizer)
ref = sg.Store().put(scope)
print(f"Stored as {ref}, with threshold {scope.threshold:.2f}")

guarded_model = sg.wrap(model, tokenizer, scope)
for prompt in PROMPTS:
    reply = guarded_model.chat(prompt, max_new_tokens=48)
    verdict = "ANSWERED" if reply.decision.allowed else "REFUSED"
    print(f"\n> {prompt}\n{verdict} (score {reply.decision.score:.2f}, {reply.decision.reason})")
    reply_line = " ".join(reply.text.split())
    if reply.truncated:
        reply_line += "..."
    print(reply_line, flush=True)
