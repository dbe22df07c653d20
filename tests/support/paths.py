"""The locations of the models and artifacts that tests load."""

from pathlib import Path

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

REPOSITORY_ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures"
TINY_MODEL_DIRECTORY = FIXTURE_DIRECTORY / "format-1/model"  # 2 layers, random weights, no chat template
TINY_STORE_DIRECTORY = FIXTURE_DIRECTORY / "format-2/scopes"  # holds fixture@1, for the tiny model
GOLDEN_STORE_DIRECTORY = REPOSITORY_ROOT / "tests/compatibility/scopes"  # holds banking@1, for `MODEL_NAME`
