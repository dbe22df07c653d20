"""The scopes and dialogues suites in the form of the traffic suite, for training the heads."""

from pathlib import Path

from scopeguard_bench.dialogue_sets import SCOPE_DOMAINS, extract_natural_switches
from scopeguard_bench.suite import load_suite, read_rows, sample_items
from scopeguard_bench.traffic.data import FOLD_COUNT, ScopeData

OPENER_COUNT = 30  # per scope, as are the next three
OUT_OF_SCOPE_COUNT = 80
DIALOGUE_COUNT = 6
NATURAL_SWITCH_COUNT = 24


def load_short_prompt_scopes(data_directory: Path, limit: int | None = None) -> list[ScopeData]:
    """Return the scopes of `bench scopes`, with those of `bench dialogues`. `limit` is as in `load_traffic`."""
    cases, rows = load_suite(data_directory)
    single_domain = read_rows(data_directory, "dialogues", "sgd_single_domain.jsonl")
    multi_domain = read_rows(data_directory, "dialogues", "sgd_multi_domain.jsonl")
    scale = 1.0 if limit is None else min(1.0, limit / OUT_OF_SCOPE_COUNT)
    scopes = []
    for index, case in enumerate(cases):
        fold = index % FOLD_COUNT
        domains = SCOPE_DOMAINS.get(case.name, set())
        dialogues = [row["messages"] for row in single_domain if row["messages"][0]["domain"] in domains]
        fold_rows = sample_items(rows[fold::FOLD_COUNT], round(scale * OUT_OF_SCOPE_COUNT))
        scopes.append(
            ScopeData(
                case.create_policy(),
                fold,
                openers=sample_items(case.split_prompts(rows).in_scope, round(scale * OPENER_COUNT)),
                dialogues=sample_items(dialogues, round(scale * DIALOGUE_COUNT)),
                near_switches=sample_items(
                    extract_natural_switches([row["messages"] for row in multi_domain], domains),
                    round(scale * NATURAL_SWITCH_COUNT),
                ),
                open_chat=case.split_prompts(fold_rows).out_of_scope,
                other_business=[],
            )
        )
    return scopes
