import torch

from scopeguard.compiler.cache import load_or_compute


def load_value(computed_value):
    return load_or_compute("kind", "key", lambda: {"value": torch.tensor([computed_value])})["value"].item()


def test_damaged_or_unwritable_cache_causes_recomputation(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPEGUARD_CACHE", str(tmp_path))
    assert (load_value(1), load_value(2)) == (1, 1)
    path = tmp_path / "kind/key"
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    assert load_value(3) == 3
    monkeypatch.setenv("SCOPEGUARD_CACHE", str(path))
    assert load_value(4) == 4
