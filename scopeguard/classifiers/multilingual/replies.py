"""The verdict on the sentences of a reply that are in a scope's languages other than English."""

from collections.abc import Sequence

import torch

from scopeguard.classifiers.multilingual.inputs import HeadKind
from scopeguard.classifiers.multilingual.scorer import MultilingualScorer
from scopeguard.decision import Reason, Verdict
from scopeguard.text.segmentation import Segment


def judge_reply_segments(scorers: Sequence[MultilingualScorer], segments: Sequence[Segment], offset: float) -> Verdict:
    """Return the verdict on `segments`. In each window, a logit of one of `scorers` plus `offset` must reach 0."""
    windows = merge_segments(segments, scorers[0].config.min_window_bytes)
    texts = [window.text for window in windows]
    logits = torch.stack([scorer.compute_logits(scorer.score_texts(texts), HeadKind.REPLY) for scorer in scorers])
    if not logits.isfinite().all():
        return Verdict(Reason.NOT_FINITE)
    best = logits.max(0)
    worst_index = int(best.values.argmin())
    scope_index = scorers[int(best.indices[worst_index])].scope_index
    margin = float(best.values[worst_index]) + offset
    if margin >= 0:
        return Verdict(Reason.IN_SCOPE, margin, scope_index)
    return Verdict(Reason.REPLY_OUT_OF_SCOPE, margin, scope_index, windows[worst_index][:2])


def merge_segments(segments: Sequence[Segment], min_bytes: int) -> list[Segment]:
    """Return `segments` merged into consecutive windows of at least `min_bytes`, or into one if they have fewer."""
    runs: list[list[Segment]] = [[]]
    byte_count = 0
    for segment in segments:
        if byte_count >= min_bytes:
            runs.append([])
            byte_count = 0
        runs[-1].append(segment)
        byte_count += len(segment.text.encode())
    if len(runs) > 1 and byte_count < min_bytes:
        last_run = runs.pop()
        runs[-1] += last_run
    return [
        Segment(min(part.start for part in run), max(part.end for part in run), " ".join(part.text for part in run))
        for run in runs
    ]
