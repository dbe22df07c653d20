"""`scopeguard review`, `scopeguard eval` and `scopeguard diff`. Each validates its files before it imports torch."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import scopeguard as sg
from scopeguard.cli.common import (
    DEFAULT_MODEL,
    EXIT_CHECK_FAILED,
    DeviceOption,
    DtypeOption,
    JsonOption,
    ModelOption,
    PolicyArgument,
    RefArgument,
    ScopeModelOption,
    StoreOption,
    configure_progress_bars,
    print_table,
    print_text,
    shorten_text,
)
from scopeguard.cli.review_prompt import collect_answers

if TYPE_CHECKING:
    from scopeguard.authoring.diff import VerdictChange
    from scopeguard.authoring.evaluation import ErrorSummary, Evaluation
    from scopeguard.policy.turns import UserTurn
    from scopeguard.rates import Rate

MaxRateOption = Annotated[float | None, typer.Option(min=0, max=1, help="Exit 1 above this rate, such as 0.05.")]

DIFF_CORPUS_PROMPT_COUNT = 300
MAX_DIFF_LINE_LENGTH = 400


def review_policy(
    policy: PolicyArgument,
    traffic: Annotated[
        Path | None,
        typer.Option(help="Prompts, conversations or a server's log. Default: the policy's traffic and background."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="The number of clusters to answer.")] = 20,
    model: ModelOption = DEFAULT_MODEL,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
) -> None:
    """Allow or deny clusters of similar messages, with one key each. Each answer is saved to the policy immediately."""
    from scopeguard.policy.editing import PolicyEditor
    from scopeguard.policy.files import read_turns
    from scopeguard.policy.turns import UserTurn

    parsed_policy = sg.Policy.from_file(policy)
    editor = PolicyEditor(policy)
    if traffic:
        turns = read_turns(traffic, scope_name=parsed_policy.name)
    else:
        turns = [UserTurn(text) for text in (*parsed_policy.traffic, *parsed_policy.background)]
    print_text("Compiling the policy", stderr=True)

    from scopeguard.authoring.answers import AnswerFile
    from scopeguard.authoring.candidates import find_candidate_turns
    from scopeguard.authoring.review import start_review

    answer_file = AnswerFile(policy)
    past_answers = answer_file.load_answers(parsed_policy)
    configure_progress_bars()
    base_model, tokenizer = sg.load_model(model, device=device, dtype=dtype)
    scope = sg.compile(parsed_policy, base_model, tokenizer, gate_only=True)
    turns = turns or find_candidate_turns([scope])
    session = start_review(sg.Guard(base_model, tokenizer, scope), parsed_policy, turns, past_answers=past_answers)
    print_text(f"{session.message_count:,} of {len(turns):,} messages are open for review.")
    if past_answers:
        print_text(f"The {len(past_answers)} earlier answers in {answer_file.path} are not asked again.")

    def save_answers() -> None:
        editor.save(allow=session.get_examples(label=True), deny=session.get_examples(label=False))
        answer_file.save_answers([*past_answers, *session.answers])

    collect_answers(session, count, save_answers)
    allowed_count = len(session.get_examples(label=True))
    denied_count = len(session.get_examples(label=False))
    print_text(f"\n{allowed_count} allowed and {denied_count} denied examples are saved in {policy}.")
    if allowed_count or denied_count:
        print_text(f"To use them, run: scopeguard compile {policy}")


def evaluate_scope(
    ref: RefArgument,
    file: Annotated[Path, typer.Argument(help="Labelled prompts, conversations or a server's log.")],
    max_false_refusals: MaxRateOption = None,
    max_leaks: MaxRateOption = None,
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report to this path.")] = None,
    worst: Annotated[int, typer.Option(min=0, help="The number of errors of each type to show.")] = 10,
    as_json: JsonOption = False,
    store: StoreOption = None,
    model: ScopeModelOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
) -> None:
    """Measure false refusals and leaks on prompts or conversations."""
    from scopeguard.policy.files import read_turns

    scope = sg.Store(store).get(ref)
    turns = read_turns(file, scope_name=scope.name, require_labels=True)
    labels = {turn.label for turn in turns}
    if max_false_refusals is not None and True not in labels:
        raise sg.PolicyError(f"False refusals cannot be measured: {file} has no prompt labelled allow.")
    if max_leaks is not None and False not in labels:
        raise sg.PolicyError(f"Leaks cannot be measured: {file} has no prompt labelled deny.")

    from scopeguard.authoring.evaluation import evaluate_guard

    configure_progress_bars()
    guard = sg.load_guard(scope, model, device=device, dtype=dtype)
    evaluation = evaluate_guard(guard, turns)
    if as_json:
        print_text(json.dumps({"scope": scope.ref, **evaluation.to_dict(worst)}, indent=1))
    else:
        _print_evaluation(evaluation, worst)
    if html:
        from scopeguard.authoring.report import render_report

        html.write_text(render_report(evaluation), encoding="utf-8", errors="replace")

    exceeded_names = []
    if max_false_refusals is not None and evaluation.false_refusals.rate.value > max_false_refusals:
        exceeded_names.append("false refusals")
    if max_leaks is not None and evaluation.leaks.rate.value > max_leaks:
        exceeded_names.append("leaks")
    if exceeded_names:
        print_text(f"Over the limit: {' and '.join(exceeded_names)}.", stderr=True)
        raise typer.Exit(EXIT_CHECK_FAILED)


def _print_evaluation(evaluation: "Evaluation", max_error_count: int) -> None:
    if evaluation.unlabelled_refusals.rate.total < len(evaluation.results):
        _print_error_summary("False refusals", evaluation.false_refusals, max_error_count)
        _print_error_summary("Leaks", evaluation.leaks, max_error_count)
    if evaluation.unlabelled_refusals.rate.total:
        _print_error_summary("Refusals of unlabelled turns", evaluation.unlabelled_refusals, max_error_count)
    if evaluation.conversations_with_refusal.total:
        _print_rate("Conversations with a refusal", evaluation.conversations_with_refusal)
    if evaluation.conversations_with_false_refusal.total:
        _print_rate("Conversations with a false refusal", evaluation.conversations_with_false_refusal)


def _print_rate(title: str, rate: "Rate") -> None:
    print_text(f"{title}: {rate}, {rate.count} of {rate.total}")


def _print_error_summary(title: str, summary: "ErrorSummary", max_error_count: int) -> None:
    _print_rate(title, summary.rate)
    for result in summary.errors[:max_error_count]:
        print_text(f"  {result.decision.score:6.3f}  {_format_turn(result.turn)}")


def _format_turn(turn: "UserTurn") -> str:
    prefix = "(follow-up) " if turn.is_follow_up else ""
    return shorten_text(prefix + turn.text)


def diff_scopes(
    before: RefArgument,
    after: RefArgument,
    prompts: Annotated[
        Path | None,
        typer.Option(help="Prompts, conversations or a server's log. Default: the examples and near corpus prompts."),
    ] = None,
    store: StoreOption = None,
    model: ScopeModelOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
) -> None:
    """Show what changed in the policy, and which prompts change verdict. Labels mark the regressions."""
    from scopeguard.policy.files import read_turns

    scope_store = sg.Store(store)
    old_scope = scope_store.get(before)
    new_scope = scope_store.get(after)
    turns = read_turns(prompts, scope_name=new_scope.name) if prompts else []

    from scopeguard.authoring.diff import describe_scope_changes, find_verdict_changes

    print_text(f"{old_scope.ref} -> {new_scope.ref}")
    for line in describe_scope_changes(old_scope, new_scope) or ["The policies are the same."]:
        print_text(shorten_text(line, MAX_DIFF_LINE_LENGTH))

    configure_progress_bars()
    if not turns:
        from scopeguard.authoring.candidates import find_candidate_turns

        turns = find_candidate_turns([old_scope, new_scope], DIFF_CORPUS_PROMPT_COUNT)
    old_guard = sg.load_guard(old_scope, model, device=device, dtype=dtype)
    new_guard = sg.load_guard(new_scope, model, device=device, dtype=dtype)
    changes = find_verdict_changes(old_guard, new_guard, turns)
    print_text(f"\n{len(changes)} of {len(turns)} prompts change verdict.")
    labelled_count = sum(turn.label is not None for turn in turns)
    if labelled_count:
        regression_count = sum(change.is_regression for change in changes)
        fix_count = sum(change.is_fix for change in changes)
        print_text(f"Of {labelled_count} labelled prompts, {regression_count} regressed and {fix_count} are fixed.")
    if changes:
        _print_verdict_changes(changes, has_labels=labelled_count > 0)


def _print_verdict_changes(changes: list["VerdictChange"], *, has_labels: bool) -> None:
    """Print the regressions in `changes`, then the other newly allowed prompts, then the newly refused ones."""
    rows = []
    for change in sorted(changes, key=lambda change: (not change.is_regression, not change.after.allowed)):
        verdict = "allowed" if change.after.allowed else "refused"
        scores = f"{change.before.score:.2f} -> {change.after.score:.2f}"
        rows.append((_describe_outcome(change), verdict, scores, _format_turn(change.turn)))
    first_column = 0 if has_labels else 1
    print_table(("outcome", "now", "score", "prompt")[first_column:], [row[first_column:] for row in rows])


def _describe_outcome(change: "VerdictChange") -> str:
    if change.is_regression:
        return "REGRESSION"
    return "fixed" if change.is_fix else ""
