import errno
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.paths import TINY_STORE_DIRECTORY
from support.scopes import replace_policy

import scopeguard as sg


@pytest.fixture(scope="module")
def scope():
    return sg.Store(TINY_STORE_DIRECTORY).get("fixture")


@pytest.fixture
def store(tmp_path):
    return sg.Store(tmp_path / "scopes")


@pytest.fixture
def current_path(store, scope):
    """The `current` file of a store that was rolled back from version 2 to version 1."""
    for stored_scope in (scope, replace_policy(scope, refusal="No."), scope):
        store.put(stored_scope)
    return store.path / "fixture/current"


def test_put_assigns_versions_and_rolls_back(store, scope):
    changed_scope = replace_policy(scope, refusal="No.")
    assert list(map(store.put, (scope, scope, changed_scope))) == ["fixture@1", "fixture@1", "fixture@2"]
    assert store.get("fixture@1") == scope
    assert store.get("fixture") == changed_scope
    assert store.put(scope) == "fixture@1"
    assert store.get("fixture").ref == "fixture@1"
    assert store.refs() == ["fixture@1", "fixture@2"]


def test_concurrent_writers_get_distinct_versions(store, scope):
    scopes = [replace_policy(scope, refusal=f"No {index}.") for index in range(6)]
    with ThreadPoolExecutor(6) as executor:
        refs = list(executor.map(store.put, scopes))
    assert sorted(refs) == [f"fixture@{version}" for version in range(1, 7)]
    assert list(map(store.get, refs)) == scopes


@pytest.mark.parametrize("ref", ["../x", "/etc/passwd", "fixture@0", "fixture@1/..", "", "fixture@9", "nothing"])
def test_get_rejects_invalid_ref(store, scope, ref):
    store.put(scope)
    with pytest.raises(sg.StoreError):
        store.get(ref)


@pytest.mark.parametrize("text", ["1", "1\n", "1\r\n", " 1 \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_current_file_accepts_bom_and_crlf(store, current_path, text, encoding):
    current_path.write_bytes(text.encode(encoding))
    assert store.get("fixture").version == 1


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\n",
        b"\xef\xbb\xbf",
        b"<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> main\n",
        b"1\n2\n",
        b"0_2",
        b"1.0",
        b"true",
        b"3",
        b"-1",
        b"\xff",
        b"\x00\x00",
        pytest.param(b"[" * 5000, id="nested"),
    ],
)
def test_ambiguous_current_file_is_named_in_error(store, scope, current_path, content):
    current_path.write_bytes(content)
    with pytest.raises(sg.StoreError, match=re.escape(str(current_path))):
        store.get("fixture")
    assert store.get("fixture@1") == scope
    store.put(scope)
    assert store.get("fixture").version == 1


def test_unreadable_current_file_is_named_in_error(store, current_path):
    current_path.unlink()
    current_path.mkdir()
    with pytest.raises(sg.StoreError, match=re.escape(f"{current_path} cannot be read")):
        store.get("fixture")


def test_missing_current_file_is_an_error_unless_there_is_one_version(store, current_path):
    current_path.unlink()
    with pytest.raises(sg.StoreError, match=re.escape(f"{current_path} is missing")):
        store.get("fixture")
    shutil.rmtree(store.path / "fixture/2")
    assert store.get("fixture").version == 1


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "modified": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2")),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("filename", ["manifest.json", "tensors.safetensors", "digest"])
@pytest.mark.parametrize("corrupt_file", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_damaged_version_is_named_skipped_and_replaced(store, scope, caplog, filename, corrupt_file):
    intact_scope = replace_policy(scope, refusal="No.")
    store.put(scope)
    store.put(intact_scope)
    corrupt_file(store.path / "fixture/1" / filename)
    with pytest.raises(sg.ArtifactError, match=r"fixture@1.*damaged"):
        store.get("fixture@1")
    assert store.read_manifests() == {"fixture@2": intact_scope.manifest}
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "fixture@1" in record.getMessage()
    assert store.get(store.put(scope)) == scope


def test_crlf_in_manifest_does_not_change_digest(store, scope):
    store.put(scope)
    path = store.path / "fixture/1/manifest.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert store.get("fixture@1") == scope


@pytest.mark.parametrize(
    ("modify_manifest", "expected_message"),
    [
        (lambda manifest: manifest.update(format=99), "Upgrade"),
        (lambda manifest: manifest["policy"].update(name="../../up"), "damaged"),
        (lambda manifest: manifest["policy"].update(allow=__file__.replace(".py", ".txt")), "damaged"),
        (lambda manifest: manifest["thresholds"].update(gate=float("nan")), "damaged"),
    ],
)
def test_put_rejects_invalid_manifest(store, scope, modify_manifest, expected_message):
    manifest = json.loads(scope.manifest_bytes)
    modify_manifest(manifest)
    with pytest.raises(sg.ArtifactError, match=expected_message):
        store.put(sg.Scope(json.dumps(manifest).encode(), scope.tensor_bytes))


def test_put_on_full_disk_leaves_no_files(store, scope, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(sg.StoreError, match="No space"):
        store.put(scope)
    assert not list(store.path.glob("*/*"))
