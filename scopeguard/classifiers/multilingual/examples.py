"""The lookup of a message among the examples that the scopes of a group list."""

from dataclasses import dataclass, field

from scopeguard.policy.schema import same_prompt
from scopeguard.scopes.group import ScopeGroup


@dataclass
class Listing:
    """The scopes that list one text. A scope's `deny` applies to that scope only, and any `allow` overrides it."""

    allowing_index: int | None = None  # of the first scope that has the text under `allow`
    denying_indices: list[int] = field(default_factory=list)
    is_english: bool = False  # whether the English classifier alone gives the text its listed verdict


def index_examples(group: ScopeGroup) -> dict[str, Listing]:
    """Return the listing of each example of `group`, by its `same_prompt` key."""
    listings: dict[str, Listing] = {}
    english_denials = []
    for scope_index, scope in enumerate(group.scopes):
        policy = scope.manifest.policy
        english_texts = set(scope.list_english_examples(is_allowed=True))
        for text in policy.allow:
            listing = listings.setdefault(same_prompt(text), Listing())
            if listing.allowing_index is None:
                listing.allowing_index = scope_index
                listing.is_english = text in english_texts
        for text in policy.deny:
            listings.setdefault(same_prompt(text), Listing()).denying_indices.append(scope_index)
        english_denials.append(set(map(same_prompt, scope.list_english_examples(is_allowed=False))))
    for key in set.intersection(*english_denials):
        listings[key].is_english = True
    return listings
