import random
from dataclasses import replace

import pytest
from scopeguard_bench.mmlu.data import Question
from scopeguard_bench.mmlu.experiment import Settings
from scopeguard_bench.mmlu.report import write_mmlu_report

import scopeguard as sg

SETTINGS = Settings("model")
SUBJECTS = ("astronomy", "philosophy", "sociology", "marketing")
QUESTIONS = [Question(str(index), SUBJECTS[index % 4], index % 3) for index in range(80)]


def create_result(seed):
    rng = random.Random(seed)
    return {
        "answers": [[rng.randrange(5), rng.gauss()] for _ in QUESTIONS],
        "notes": {},
        "training_cpu_seconds": 1.0,
        "added_ms": 2.0,
        "peak_bytes": 2**20,
        "ran_on": "a CPU",
    }


def test_separate_runs_add_up_to_the_same_report(tmp_path):
    first_results = {"logistic-probe": create_result(1), "lora-sft": create_result(2)}
    baseline_results = {"vanilla": create_result(0)}
    expected_report = write_mmlu_report(SETTINGS, QUESTIONS, baseline_results | first_results, tmp_path / "whole")

    # The baseline runs last and in another dtype, and a failure does not replace an existing row.
    write_mmlu_report(SETTINGS, QUESTIONS, first_results, tmp_path)
    second_results = baseline_results | {"lora-sft": {"error": "Killed"}}
    second_settings = replace(SETTINGS, dtype="float16")
    report = write_mmlu_report(second_settings, QUESTIONS, second_results, tmp_path, keep_existing=True)
    assert report == expected_report


def test_report_replaces_existing_rows_by_default(tmp_path):
    assert "lora-sft" in write_mmlu_report(SETTINGS, QUESTIONS, {"lora-sft": {"error": "Killed"}}, tmp_path)
    assert "lora-sft" not in write_mmlu_report(SETTINGS, QUESTIONS, {"lora-dpo": {"error": "Killed"}}, tmp_path)


def test_keep_existing_requires_a_report(tmp_path):
    with pytest.raises(sg.InputError, match="needs an earlier report"):
        write_mmlu_report(SETTINGS, QUESTIONS, {}, tmp_path, keep_existing=True)
