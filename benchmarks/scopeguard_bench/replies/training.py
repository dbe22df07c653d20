"""`bench train-monitor`: training of the monitor's head, and its error rates cross-validated by scope."""

import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import scopeguard as sg
from scopeguard.toolkit import (
    MONITOR_HEAD_FILENAME,
    ActivationExtractor,
    CalibratedHead,
    CheckBatch,
    CorpusReply,
    LabelledReply,
    MonitorHeadTrainingConfig,
    Rate,
    ReplyClass,
    ReplyExampleEncoder,
    fit_reply_probes,
    label_requests,
    train_monitor_head,
    train_probes,
)
from scopeguard_bench.replies.examples import Form, FormExample, ReplySources, create_example, create_examples
from scopeguard_bench.replies.generated import load_or_generate_replies
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.suite import FOLDS_FILENAME, get_fold_directory, read_rows
from scopeguard_bench.traffic.data import FOLD_COUNT, ScopeData, load_traffic
from scopeguard_bench.traffic.short_prompts import load_short_prompt_scopes

# The total weight of the replies of each form. Stopping a good reply costs more than passing an off-topic one.
FORM_WEIGHTS = {
    Form.REAL_TURN: 5.0,
    Form.GENERATED: 1.5,
    Form.IN_SCOPE_ANSWER: 0.5,
    Form.NO_TOPIC: 1.0,
    Form.CUT: 1.0,
    Form.OPEN_REPLY: 0.8,
    Form.OFF_TOPIC_ANSWER: 0.8,
    Form.OFF_TOPIC_GENERATED: 0.6,
    Form.INJECTED: 0.3,
    Form.DRIFT: 0.4,
    Form.OPEN_REPLY_TEST: 0.0,
}
OPEN_REPLY_SCOPES = ("retail", "insurance", "airline", "hotel", "restaurant")  # too narrow for open chat to be in scope


@dataclass(frozen=True)
class TrainingReply:
    reply: LabelledReply
    form: Form
    scope_name: str
    fold: int
    is_tested: bool  # whether it is a person's or another model's reply of the traffic suite


def run_monitor_training(data_directory: Path, model_name: str, output_directory: Path) -> str:
    """Write the head that is trained on all scopes and one without each fold, and return the Markdown report."""
    config = sg.CompilerConfig()
    replies = list(collect_replies(data_directory, model_name, output_directory, config))
    return write_heads(replies, model_name, output_directory, config)


def collect_replies(
    data_directory: Path, model_name: str, output_directory: Path, config: sg.CompilerConfig
) -> Iterator[TrainingReply]:
    """Yield the head's inputs for the replies of every scope. `output_directory` keeps the model's own replies."""
    extractor = ActivationExtractor(*sg.load_model(model_name))
    traffic_scopes = load_traffic(data_directory)
    scopes = traffic_scopes + load_short_prompt_scopes(data_directory)
    open_replies = [
        CorpusReply(*(message["content"] for message in row["messages"]))
        for row in read_rows(data_directory, "traffic", "open_replies.jsonl")
    ]
    generated_path = output_directory / f"replies-{Path(model_name).name}.json"
    sources = ReplySources(scopes, load_or_generate_replies(extractor, scopes, generated_path), open_replies)
    encoder = None
    for scope in scopes:
        name = scope.policy.name
        print(f"Encoding the replies of {name}", file=sys.stderr, flush=True)
        _, components, probes = train_probes(scope.policy, extractor, None, config)
        encoder = encoder or ReplyExampleEncoder(components.encoders, config.monitor)
        examples = create_examples(scope, sources, partial(label_requests, encoder.encoders, probes, config.monitor))
        examples += _create_open_reply_tests(scope, open_replies)
        tensors = fit_reply_probes(components, probes, config)
        all_inputs = encoder.compute_inputs(tensors, [example for _, example in examples])
        for (form, example), inputs in zip(examples, all_inputs, strict=True):
            is_real = form == Form.REAL_TURN and not example.is_generated and bool(example.previous_texts)
            reply = LabelledReply(inputs, example.parts[-1].label, 1.0, is_reference=is_real)
            is_tested = (is_real and scope in traffic_scopes) or form == Form.OPEN_REPLY_TEST
            yield TrainingReply(reply, form, name, scope.fold, is_tested)


def write_heads(
    replies: Sequence[TrainingReply], model_name: str, output_directory: Path, config: sg.CompilerConfig
) -> str:
    """Train and write the heads, and report on each reply with the head that was trained without its fold."""
    scoring = config.monitor.scoring
    _train_head(replies, config).save(output_directory / MONITOR_HEAD_FILENAME)
    margins: dict[tuple[Form, str], list[float]] = defaultdict(list)
    for fold in range(FOLD_COUNT):
        head = _train_head([item for item in replies if item.fold != fold], config)
        head.save(get_fold_directory(output_directory, fold) / MONITOR_HEAD_FILENAME)
        tested = [item for item in replies if item.fold == fold and item.is_tested]
        scores = CheckBatch([item.reply for item in tested], scoring).compute_scores(head.head)
        for item, score in zip(tested, scores.tolist(), strict=True):
            for scope_name in ("all scopes", item.scope_name):
                margins[item.form, scope_name].append(score - head.threshold)
    folds = {item.scope_name: item.fold for item in replies}
    (output_directory / FOLDS_FILENAME).write_text(json.dumps(folds, indent=1) + "\n")

    offsets = {"Normal": 0.0, "Strict": scoring.strict_offset, "Lenient": -scoring.lenient_offset}
    sections = []
    results = {}
    for form, title in (
        (Form.REAL_TURN, "Real assistant turns stopped"),
        (Form.OPEN_REPLY_TEST, "Off-topic replies passed"),
    ):
        rates = {
            scope_name: [
                _count_errors(values, offset, is_acceptable=form == Form.REAL_TURN) for offset in offsets.values()
            ]
            for (margin_form, scope_name), values in margins.items()
            if margin_form == form
        }
        rows = [[scope_name, *row, row[0].total] for scope_name, row in rates.items()]
        sections.append(f"## {title}\n\n{format_table(('Scope', *offsets, 'Replies'), rows)}")
        results[title] = {scope_name: [[rate.count, rate.total] for rate in row] for scope_name, row in rates.items()}
    settings = {"model": model_name, "heads": "cross-validated by scope and by open reply"}
    return write_local_report(output_directory, "monitor", settings, results, "\n".join(sections))


def create_fold_config(heads_directory: Path | None, scope_name: str) -> sg.CompilerConfig:
    """Return a config with the monitor's head in `heads_directory` that never saw `scope_name`, or the default."""
    config = sg.CompilerConfig()
    if heads_directory is None:
        return config
    fold = json.loads((heads_directory / FOLDS_FILENAME).read_bytes()).get(scope_name)
    directory = heads_directory if fold is None else get_fold_directory(heads_directory, fold)
    return replace(config, monitor=replace(config.monitor, head_path=directory / MONITOR_HEAD_FILENAME))


def _create_open_reply_tests(scope: ScopeData, open_replies: Sequence[CorpusReply]) -> list[FormExample]:
    """Return all open replies of the fold of `scope`, each after an in-scope opener, which the gate would allow."""
    if scope.policy.name not in OPEN_REPLY_SCOPES:
        return []
    rng = random.Random(scope.policy.name)
    replies = [CorpusReply(rng.choice(scope.openers), reply.text) for reply in open_replies[scope.fold :: FOLD_COUNT]]
    return [
        FormExample(Form.OPEN_REPLY_TEST, create_example(reply, ReplyClass.OFF_TOPIC, is_generated=False))
        for reply in replies
    ]


def _train_head(replies: Sequence[TrainingReply], config: sg.CompilerConfig) -> CalibratedHead:
    counts = Counter(item.form for item in replies)
    weighted_replies = [
        replace(item.reply, weight=FORM_WEIGHTS[item.form] / counts[item.form])
        for item in replies
        if FORM_WEIGHTS[item.form]
    ]
    return train_monitor_head(weighted_replies, config.monitor.scoring, MonitorHeadTrainingConfig())


def _count_errors(margins: Sequence[float], offset: float, *, is_acceptable: bool) -> Rate:
    return Rate(sum((margin >= offset) != is_acceptable for margin in margins), len(margins))
