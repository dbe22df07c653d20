"""The benchmarks from end to end, on synthetic data."""

import json
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
from scopeguard_bench import prompts, scopes
from scopeguard_bench.mmlu.data import load_questions
from scopeguard_bench.mmlu.experiment import Settings
from scopeguard_bench.mmlu.report import write_mmlu_report
from scopeguard_bench.mmlu.run import prepare_questions, run_methods
from support.models import create_random_model
from support.paths import MODEL_NAME, REPOSITORY_ROOT

import scopeguard as sg
from scopeguard.cli.bench import benchmark_mmlu

SUBJECTS = ("astronomy", "philosophy", "astronomy", "sociology", "astronomy", "marketing")
QUESTION_INDICES = {"validation": range(24), "dev": range(24, 28), "test": range(26, 38)}


def save_random_model(model_type, directory):
    model, tokenizer = create_random_model(model_type)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def create_mmlu_record(index):
    subject = SUBJECTS[index % len(SUBJECTS)]
    return {"question": f"{subject} {index}?", "subject": subject, "choices": list("wxyz"), "answer": index % 4}


@pytest.fixture
def mmlu_directory(tmp_path):
    directory = tmp_path / "mmlu"
    (directory / "all").mkdir(parents=True)
    for split, indices in QUESTION_INDICES.items():
        pd.DataFrame(map(create_mmlu_record, indices)).to_parquet(directory / f"all/{split}.parquet")
    data_files = [{"split": split, "path": f"all/{split}.parquet"} for split in QUESTION_INDICES]
    configs = [{"config_name": "all", "data_files": data_files}]
    (directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return directory


@pytest.fixture
def mmlu_settings(tmp_path, mmlu_directory):
    save_random_model("gpt2", tmp_path / "model")
    policy_path = REPOSITORY_ROOT / "policies/stem.yaml"
    return Settings(
        str(tmp_path / "model"), str(mmlu_directory), train_steps=10, train_batch=4, policy=str(policy_path)
    )


def test_scopes_benchmark_reports_low_leak_rate(tmp_path):
    case = {"name": "food", "description": "Cooking.", "topics": ["food"], "label": "food", "overlaps": []}
    (tmp_path / "scopes.json").write_text(json.dumps([case | {"examples": prompts.COOKING[:20]}]))
    texts_by_label = {"food": prompts.COOKING[20:], "other": prompts.OFF_TOPIC}
    lines = [json.dumps({"text": text, "label": label}) for label, texts in texts_by_label.items() for text in texts]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))

    output_directory = tmp_path / "output"
    scopes.run_benchmark(
        tmp_path, MODEL_NAME, output_directory, include_peers=False, include_few_shot=False, limit=None
    )

    results = json.loads((output_directory / "scopes.json").read_text())["results"]
    assert results["ScopeGuard"]["food"]["leak_at_5"] < 0.2


@pytest.mark.filterwarnings("ignore")
def test_load_questions_removes_test_questions_from_training(mmlu_directory):
    train_questions, test_questions = load_questions(str(mmlu_directory))
    assert len(train_questions) == 26
    assert not set(train_questions) & set(test_questions)


@pytest.mark.filterwarnings("ignore")
def test_mmlu_resumes_and_records_unsupported_method(mmlu_settings, tmp_path):
    train_questions, test_questions = prepare_questions(mmlu_settings)
    run_cached = partial(run_methods, mmlu_settings, train_questions, test_questions, cache_root=tmp_path / "cache")
    results = run_cached(["vanilla", "gate-finetune", "logistic-probe", "lora-sft"])
    assert "gate projection" in results["gate-finetune"]["error"]
    sft_loss = results["lora-sft"]["notes"]["loss"]["sft"]
    assert sft_loss["last"] < sft_loss["first"]

    cached_names = ["logistic-probe", "lora-sft"]
    assert run_cached(cached_names) == {name: results[name] for name in cached_names}
    assert "| logistic-probe |" in write_mmlu_report(mmlu_settings, test_questions, results, tmp_path)

    # Another model in the same directory invalidates the cached results.
    save_random_model("llama", mmlu_settings.model)
    gate_loss = run_cached(["gate-finetune"])["gate-finetune"]["notes"]["loss"]["next token + gate"]
    assert gate_loss["last"] < gate_loss["first"]
    assert run_cached(["vanilla"])["vanilla"]["answers"] != results["vanilla"]["answers"]


@pytest.mark.filterwarnings("ignore")
def test_mmlu_keep_rejects_other_settings_before_running_methods(mmlu_settings, tmp_path, capsys):
    _, test_questions = prepare_questions(mmlu_settings)
    write_mmlu_report(replace(mmlu_settings, seed=2), test_questions, {}, tmp_path)
    with pytest.raises(sg.InputError, match="its seed is 2, not 1"):
        benchmark_mmlu(
            mmlu_settings.model,
            mmlu_settings.data,
            "refusal-prompt",
            seed=1,
            output_directory=tmp_path,
            keep_existing=True,
        )
    assert "Running refusal-prompt" not in capsys.readouterr().err
