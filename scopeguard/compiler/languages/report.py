"""The error rates in each language, from the shipped classifier with the probes of each cross-validation fold."""

from collections.abc import Sequence
from dataclasses import replace

from scopeguard.artifact import languages as names
from scopeguard.artifact.manifest import Disagreement, LanguageReport
from scopeguard.classifiers.base import Turn, TurnContext
from scopeguard.classifiers.registry import create_classifier
from scopeguard.compiler.languages.config import LanguageTrainingConfig
from scopeguard.compiler.languages.scope_probe import HeldOutText, ScopeProbe
from scopeguard.compiler.languages.shared import SharedComponents
from scopeguard.compiler.languages.split import PolicySplit
from scopeguard.compiler.training.calibration import find_disagreements
from scopeguard.rates import Rate
from scopeguard.scopes.group import ScopeGroup
from scopeguard.scopes.loader import LoadedScope
from scopeguard.text.languages import format_language


def measure_languages(
    scope: LoadedScope,
    codes: Sequence[str],
    probe: ScopeProbe,
    shared: SharedComponents,
    config: LanguageTrainingConfig,
) -> tuple[LanguageReport, ...]:
    """Return a report for each of `codes`. The policy of `scope` must not list the held-out examples."""
    examples = {
        code: [text for text in probe.held_out_examples if text.language == code][: config.max_reported_examples]
        for code in codes
    }
    requests = {code: [text for text in probe.held_out_requests if text.language == code] for code in codes}
    texts = [text for code in codes for text in examples[code] + requests[code]]
    is_allowed: dict[HeldOutText, bool] = {}
    for fold in {text.fold for text in texts}:
        other_examples = probe.examples[probe.example_folds != fold]
        fold_tensors = {
            f"{names.SCOPE_PROBE}.weights": probe.fit.fold_probe.weights[:, [fold]],
            f"{names.ACT_PROBE}.weights": shared.act_fold_weights[fold],
            names.EXAMPLES: other_examples if len(other_examples) else 0 * probe.examples,
        }
        fold_texts = [text for text in texts if text.fold == fold]
        fold_scope = replace(scope, tensors=scope.tensors | fold_tensors)
        passes = _classify_openers(fold_scope, [text.text for text in fold_texts])
        is_allowed.update(zip(fold_texts, passes, strict=True))
    return tuple(
        LanguageReport(
            code=code,
            false_refusals=Rate(sum(not is_allowed[text] for text in examples[code]), len(examples[code])),
            leaks=Rate(sum(is_allowed[text] for text in requests[code]), len(requests[code])),
        )
        for code in codes
    )


def find_native_disagreements(scope: LoadedScope, split: PolicySplit) -> tuple[Disagreement, ...]:
    """Return the disagreements among the examples of `split` that are not English, which `scope` must not list."""
    allow = [split.policy.allow[index] for index in split.allow_languages]
    deny = [split.policy.deny[index] for index in split.deny_languages]
    return find_disagreements(allow, deny, _classify_openers(scope, allow + deny))


def _classify_openers(scope: LoadedScope, texts: Sequence[str]) -> list[bool]:
    """Return whether `scope` allows each of `texts` as the only turn of a conversation."""
    classifier = create_classifier(ScopeGroup([scope]), early_exit=True)
    encodings = classifier.encode_turns([Turn("user", text, (), True) for text in texts])
    return [classifier.classify_turn(encoding, TurnContext()).reason.is_allowed for encoding in encodings]


def create_notes(reports: Sequence[LanguageReport], config: LanguageTrainingConfig) -> list[str]:
    """Return advice on the `reports` that rest on too few examples or have a high error rate."""
    notes = []
    for report in reports:
        name = format_language(report.code)
        missing_count = config.min_reported_examples - report.false_refusals.total
        if missing_count > 0:
            notes.append(f"{name} has too few examples to know its false refusal rate. Add {missing_count} or more.")
        if report.false_refusals.value > config.max_error_rate:
            notes.append(f"Warning: {report.false_refusals} of held-out examples in {name} were refused. Add more.")
        if report.leaks.value > config.max_error_rate:
            notes.append(f"Warning: {report.leaks} of off-topic prompts in {name} passed. Add `deny` examples.")
    return notes
