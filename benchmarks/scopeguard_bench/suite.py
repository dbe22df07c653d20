"""The evaluation data's scopes and prompts, and the context in which they are compiled and scored."""

import json
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import scopeguard as sg

T = TypeVar("T")

FOLDS_FILENAME = "folds.json"  # in a directory of heads: the fold of each scope

PromptRow = dict[str, str]  # has the keys "text" and "label"


class PromptSplit(NamedTuple):
    in_scope: list[str]
    out_of_scope: list[str]


@dataclass(frozen=True)
class ScopeCase:
    """One entry of `scopes.json`. Prompts with `label` are in scope; those with a label in `overlaps` are ambiguous."""

    name: str
    description: str
    topics: list[str]
    label: str
    overlaps: list[str]
    examples: list[str]

    def create_policy(self, example_count: int | None = None, **overrides: Any) -> sg.Policy:
        """Return a policy with the first `example_count` examples (default: all) and the fields in `overrides`."""
        fields = {"name": self.name, "description": self.description, "allow": self.examples[:example_count]}
        return sg.Policy(**(fields | overrides))

    def split_prompts(self, rows: Sequence[PromptRow]) -> PromptSplit:
        """Split the texts of `rows` by their label. Ambiguous prompts are in neither part."""
        related_labels = (self.label, *self.overlaps)
        return PromptSplit(
            in_scope=[row["text"] for row in rows if row["label"] == self.label],
            out_of_scope=[row["text"] for row in rows if row["label"] not in related_labels],
        )


def find_data_file(data_directory: Path, subdirectory: str, filename: str) -> Path:
    """Return the path of `subdirectory`/`filename`. `data_directory` is the data's root, or a directory in the root."""
    for directory in (data_directory, data_directory / subdirectory, data_directory.parent / subdirectory):
        if (directory / filename).is_file():
            return directory / filename
    raise sg.InputError(f"The data directory {data_directory} does not contain {subdirectory}/{filename}.")


def read_rows(data_directory: Path, subdirectory: str, filename: str) -> list[dict[str, Any]]:
    """Return the records of a JSON Lines file. The parameters are as in `find_data_file`."""
    with find_data_file(data_directory, subdirectory, filename).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def load_suite(data_directory: Path) -> tuple[list[ScopeCase], list[PromptRow]]:
    """Return the scopes and the labelled prompts in `data_directory`."""
    cases_path = find_data_file(data_directory, "scopes", "scopes.json")
    cases = [ScopeCase(**fields) for fields in json.loads(cases_path.read_text(encoding="utf-8"))]
    return cases, read_rows(data_directory, "scopes", "prompts.jsonl")


def sample_items(items: Sequence[T], limit: int | None, seed: int = 0) -> list[T]:
    """Return a sample of `limit` of `items`, drawn with `seed`; all of them if `limit` is None or not smaller."""
    if limit is None or limit >= len(items):
        return list(items)
    return random.Random(seed).sample(items, limit)


def get_fold_directory(heads_directory: Path, fold: int) -> Path:
    """Return the directory of the heads that were trained without `fold`."""
    return heads_directory / f"fold-{fold}"


class BenchmarkContext:
    """The model `model_name` with a temporary store.

    Scopes are selected by policy token, so one guard encodes each prompt once for all of them. With
    `heads_directory`, the output of `bench train-heads`, each scope is compiled with the heads that never saw it.
    """

    def __init__(self, model_name: str, heads_directory: Path | None = None) -> None:
        self._heads_directory = heads_directory
        self.model, self.tokenizer = sg.load_model(model_name)
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.store = sg.Store(Path(self._temporary_directory.name, "store"))
        self.issuer = sg.Issuer(self.store, Path(self._temporary_directory.name, "keys"))
        self.issuer.keygen()
        self.guard = sg.Guard(self.model, self.tokenizer, self.store)
        self.full_depth_guard = sg.Guard(self.model, self.tokenizer, self.store, early_exit=False)

    def describe_heads(self) -> str:
        return "cross-validated by scope" if self._heads_directory else "as shipped, trained on this data"

    def compile_scope(
        self, policy: sg.Policy, *, gate_only: bool = True, config: sg.CompilerConfig | None = None
    ) -> sg.Scope:
        """Compile `policy` with `config`, and return the stored scope. `gate_only` omits guidance."""
        config = config or sg.CompilerConfig()
        if self._heads_directory:
            fold = json.loads((self._heads_directory / FOLDS_FILENAME).read_bytes()).get(policy.name)
            directory = self._heads_directory if fold is None else get_fold_directory(self._heads_directory, fold)
            config = replace(config, heads_directory=directory)
        scope = sg.compile(policy, self.model, self.tokenizer, gate_only=gate_only, config=config)
        return self.store.get(self.store.put(scope))

    def compute_margins(
        self, scope: sg.Scope, requests: Sequence[sg.Messages], *, early_exit: bool = True
    ) -> list[float]:
        """Return the margin of each of `requests` under `scope`, with or without `early_exit`. Negative is refused."""
        guard = self.guard if early_exit else self.full_depth_guard
        decisions = guard.check_batch(requests, token=self.issuer.issue(scope.ref))
        return [decision.score - decision.threshold for decision in decisions]
