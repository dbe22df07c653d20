"""Calibration of a scope. It runs the shipped classifier on examples that each fold's probes have not seen."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from scopeguard.artifact.formats import GATE_PROBE
from scopeguard.artifact.manifest import Disagreement, Manifest, Report
from scopeguard.classifiers.base import Turn, TurnContext
from scopeguard.classifiers.learned.config import LearnedConfig, create_classifier_record
from scopeguard.classifiers.learned.scope_judge import convert_to_logit, convert_to_probability
from scopeguard.classifiers.registry import create_classifier
from scopeguard.compiler.config import CalibrationConfig
from scopeguard.compiler.training.head import HeadBundle
from scopeguard.compiler.training.kernel_ridge import NO_FOLD
from scopeguard.compiler.training.scope_probes import ScopeProbes
from scopeguard.rates import Rate
from scopeguard.scopes.encoders import Encoders
from scopeguard.scopes.group import ScopeGroup
from scopeguard.scopes.loader import LoadedScope

MAX_QUOTED_CHARACTERS = 80


class _HeldOutText(NamedTuple):
    text: str
    fold: int  # or `NO_FOLD`
    support_index: int | None = None


@dataclass(frozen=True)
class _CrossValidator:
    manifest: Manifest
    encoders: Encoders
    probes: ScopeProbes
    heads: HeadBundle
    threshold: float

    def create_manifest(self, config: LearnedConfig) -> Manifest:
        thresholds = self.manifest.thresholds.model_copy(update={"gate": self.threshold})
        return self.manifest.model_copy(
            update={"classifier": create_classifier_record(config), "thresholds": thresholds}
        )

    def compute_margins(self, texts: Sequence[_HeldOutText], config: LearnedConfig, *, early_exit: bool) -> Tensor:
        """Return the logit of each of `texts` as an opening message, minus that of the threshold."""
        unlisted_policy = self.manifest.policy.model_copy(update={"allow": (), "deny": ()})
        manifest = self.create_manifest(config).model_copy(update={"policy": unlisted_policy})
        margins = torch.zeros(len(texts))
        for fold in {text.fold for text in texts}:
            tensors = self.probes.create_fold_tensors(fold) | self.heads.to_tensors()
            group = ScopeGroup([LoadedScope(manifest.policy.name, "", manifest, self.encoders, tensors, {})])
            classifier = create_classifier(group, early_exit=early_exit)
            indices = [index for index, text in enumerate(texts) if text.fold == fold]
            encodings = classifier.encode_turns([Turn("user", texts[index].text, (), True) for index in indices])
            for index, encoding in zip(indices, encodings, strict=True):
                score = group.create_decision(classifier.classify_turn(encoding, TurnContext())).score
                margins[index] = convert_to_logit(score) - convert_to_logit(self.threshold)
        return margins


def calibrate_scope(
    manifest: Manifest, encoders: Encoders, probes: ScopeProbes, heads: HeadBundle, settings: CalibrationConfig
) -> Manifest:
    """Return `manifest` with a threshold for the policy's `false_refusal_rate`, and the error rates that result.

    The threshold comes from the real traffic that `heads` were trained on, since a policy's examples are too few and
    too clean to place it. Those examples then shift the logit of opening messages only.
    """
    policy = manifest.policy
    target_rate = settings.refusal_rate_fraction * policy.false_refusal_rate
    threshold_logit = float(heads.opener_logits.quantile(settings.training_rate_fraction * policy.false_refusal_rate))
    validator = _CrossValidator(manifest, encoders, probes, heads, convert_to_probability(threshold_logit))
    config = probes.config.model_copy(
        update={
            "min_assistant_logit": heads.min_assistant_logit,
            "early_allow_margin": heads.early_allow_margin,
            "early_refuse_margin": heads.early_refuse_margin,
            "uncertainty_margin": heads.uncertainty_margin,
        }
    )
    allowed = _select_examples(policy.allow, 0, probes, settings)
    denied = _select_examples(policy.deny, len(policy.allow), probes, settings)
    if allowed:
        config = _adjust_openers(validator, config, allowed, denied, target_rate, settings)

    short_negatives = [text for text in probes.held_out_negatives if len(text) <= settings.max_negative_characters]
    negatives = [_HeldOutText(text, fold=0) for text in short_negatives[: settings.negative_count]]
    margins = validator.compute_margins(allowed + denied + negatives, config, early_exit=True)
    allowed_passes, denied_passes, negative_passes = (margins >= 0).split([len(allowed), len(denied), len(negatives)])
    false_refusals = Rate(int((~allowed_passes).sum()), len(allowed))
    opener_refusal_rate = false_refusals.value if allowed else target_rate
    follow_up_refusal_rate = float((heads.dialogue_logits < threshold_logit).float().mean())
    examples = [_HeldOutText(text, NO_FOLD) for text in policy.allow + policy.deny]
    example_margins = validator.compute_margins(examples, config, early_exit=True)
    disagreements = find_disagreements(policy.allow, policy.deny, (example_margins >= 0).tolist())
    notes = _create_notes(false_refusals, len(policy.allow), policy.false_refusal_rate, settings)
    report = Report(
        false_refusals=false_refusals,
        leaks=Rate(int(negative_passes.sum()), len(negatives)),
        denied_leaks=Rate(int(denied_passes.sum()), len(denied)),
        conversation_refusal_rate=1 - (1 - opener_refusal_rate) * (1 - follow_up_refusal_rate),
        disagreements=disagreements,
        traffic_clusters=manifest.report.traffic_clusters,
        notes=(*notes, *describe_disagreements(disagreements, settings), *manifest.report.notes),
    )
    return validator.create_manifest(config).model_copy(update={"report": report})


def find_disagreements(allow: Sequence[str], deny: Sequence[str], passes: Sequence[bool]) -> tuple[Disagreement, ...]:
    """Return the examples that get their verdict only because they are listed.

    `passes` has the model's verdict on each of `allow`, then on each of `deny`.
    """
    labels = [True] * len(allow) + [False] * len(deny)
    return tuple(
        Disagreement(text=text, is_allowed=is_allowed)
        for text, is_allowed, has_passed in zip([*allow, *deny], labels, passes, strict=True)
        if has_passed != is_allowed
    )


def describe_disagreements(
    disagreements: Sequence[Disagreement], settings: CalibrationConfig, *, is_english: bool = True
) -> Iterator[str]:
    """Yield a note on the allowed and on the denied `disagreements`. Only English examples have a paraphrase match."""
    noun = "examples" if is_english else "examples in other languages"
    subject = "They and their close paraphrases" if is_english else "They"
    for key, is_allowed, verb in (("allow", True, "refuse"), ("deny", False, "allow")):
        texts = [_quote_example(item.text) for item in disagreements if item.is_allowed == is_allowed]
        if texts:
            names = ", ".join(texts[: settings.max_named_disagreements])
            yield (
                f"The model would {verb} {len(texts)} of the `{key}` {noun}: {names}. {subject} keep the listed "
                "verdict. Add more examples like them to cover other wordings."
            )


def _quote_example(text: str) -> str:
    """Truncate by characters, since Chinese and Japanese have no spaces between words."""
    text = " ".join(text.split())
    if len(text) > MAX_QUOTED_CHARACTERS:
        text = f"{text[:MAX_QUOTED_CHARACTERS]} [...]"
    return repr(text)


def _select_examples(
    texts: Sequence[str], first_index: int, probes: ScopeProbes, settings: CalibrationConfig
) -> list[_HeldOutText]:
    """Return one of each group of near-duplicate `texts`, whose support rows start at `first_index`."""
    representatives = {}
    for index, text in enumerate(texts, first_index):
        representatives[int(probes.example_groups[index])] = _HeldOutText(text, int(probes.folds[index]), index)
    count = min(len(representatives), settings.max_examples)
    return random.Random(settings.seed).sample(list(representatives.values()), count)


def _adjust_openers(
    validator: _CrossValidator,
    config: LearnedConfig,
    allowed: list[_HeldOutText],
    denied: list[_HeldOutText],
    target_rate: float,
    settings: CalibrationConfig,
) -> LearnedConfig:
    """Return `config` with the terms that adapt the logit of an opening message to the held-out examples."""
    has_both_sides = min(len(allowed), len(denied)) >= settings.min_two_sided_examples
    texts = allowed + denied if has_both_sides else allowed
    margins = validator.compute_margins(texts, config, early_exit=False)
    if has_both_sides:
        # So many labels make the scope's own probe better than the head assumes.
        fit = validator.probes.fits[GATE_PROBE]
        indices = [text.support_index for text in texts]
        scores = fit.compute_held_out_scores(fit.probe.support[indices], validator.probes.folds[indices])
        typical_score = float(scores[: len(allowed)].median())
        shortfalls = (scores - typical_score).clamp(max=0)
        labels = [True] * len(allowed) + [False] * len(denied)
        weight = max(
            settings.probe_weights, key=lambda weight: (roc_auc_score(labels, margins + weight * shortfalls), weight)
        )
        allowed_margins, denied_margins = (margins + weight * shortfalls).split([len(allowed), len(denied)])
        lowest_allowed = float(allowed_margins.quantile(target_rate))
        highest_denied = float(denied_margins.quantile(1 - target_rate))
        cutoff = min(lowest_allowed, (lowest_allowed + highest_denied) / 2)  # in the gap, if the sides are separable
        bias = max(-cutoff, -settings.max_opener_bias)
        return config.model_copy(
            update={"opener_probe_weight": weight, "opener_typical_probe": typical_score, "opener_bias": bias}
        )
    example_weight = len(allowed) / (len(allowed) + settings.equal_weight_example_count)
    bias = -example_weight * float(margins.quantile(target_rate))
    return config.model_copy(update={"opener_bias": min(max(bias, 0.0), settings.max_opener_bias)})


def _create_notes(
    false_refusals: Rate, example_count: int, expected_rate: float, settings: CalibrationConfig
) -> tuple[str, ...]:
    notes = []
    missing_count = settings.min_reported_example_count - false_refusals.total
    if missing_count > 0:
        description = f"{example_count} allowed examples"
        if false_refusals.total < example_count:
            description += f" in only {false_refusals.total} distinct wordings"
        notes.append(
            f"With {description} there are too few to know the false refusal rate. Add at least {missing_count} more, "
            "as your users type them."
        )
    if false_refusals.total and false_refusals.value > expected_rate:
        notes.append(
            f"Warning: {false_refusals.count} of {false_refusals.total} held-out examples were refused, which is above "
            f"false_refusal_rate={expected_rate:g}. Add varied examples of the same intents."
        )
    return tuple(notes)
