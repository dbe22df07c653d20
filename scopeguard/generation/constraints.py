"""The logits processor that holds each row to its request's grammar."""

import torch
from torch import Tensor

from scopeguard.generation.tracker import ReplyTracker
from scopeguard.models.grammar import GrammarCompiler


class GrammarLogitsProcessor:
    """Constrains the rows of `tracker` whose request has a grammar, until one of `eos_token_ids`."""

    def __init__(self, tracker: ReplyTracker, compiler: GrammarCompiler, eos_token_ids: list[int]) -> None:
        self._tracker = tracker
        self._constraints = {
            index: compiler.create_constraint(row.request.grammar, eos_token_ids)
            for index, row in enumerate(tracker.rows)
            if row.request.grammar
        }

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        replies = self._tracker.get_replies(input_ids)
        is_allowed = torch.ones(scores.shape, dtype=torch.bool)
        for index, constraint in self._constraints.items():
            mask = constraint.compute_mask(replies[index])
            if mask is not None:
                is_allowed[index] = mask[: scores.shape[1]]
        is_forbidden = ~is_allowed.to(scores.device)
        # An option such as `min_new_tokens` can rule out every token that the grammar allows. The grammar prevails.
        has_conflict = scores.masked_fill(is_forbidden, -torch.inf).amax(1, keepdim=True) == -torch.inf
        return scores.masked_fill(has_conflict, 0.0).masked_fill(is_forbidden, -torch.inf)
