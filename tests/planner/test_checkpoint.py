import json

import pytest

from framework import hub
from framework.checkpoint import INDEX, fetch_metadata, fetch_weights, read_json, stored_tensors
from framework.errors import CheckpointError, ConfigError, PartitaError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"é": 1\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("content", "line"), [(b'{\n"a": 1\n"b": 2}', 3), (b'{\n"\xe9": 1}', 2), (b"[]", 1), (b"", 1)]
)
def test_bad_json_names_file_and_line(tmp_path, content, line):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"a.json, line {line}"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        (["m.gguf"], "m.gguf", "is GGUF"),
        (["m.gguf"], "", "holds GGUF"),
        (["config.json"], "config.json", "use its folder"),
        ([], "absent", "neither a folder nor a hub id"),
        ([], "", "has no config.json"),
        (["config.json", "pytorch_model.bin"], "", "convert them to safetensors"),
        (["config.json"], "", "model.weights=random"),
    ],
)
def test_what_is_not_a_checkpoint(tmp_path, files, path, expected):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(PartitaError, match=expected):
        fetch_weights(str(tmp_path / path))


def test_only_the_indexed_shards_are_weights(tmp_path):
    def index(shard):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"x": shard, "y": shard}}))

    for name in ("config.json", "a.safetensors", "consolidated.safetensors"):
        (tmp_path / name).write_text("{}")
    index("a.safetensors")
    assert fetch_weights(str(tmp_path)) == [tmp_path / "a.safetensors"]
    index("b.safetensors")
    with pytest.raises(CheckpointError, match=r"b\.safetensors is missing"):
        fetch_weights(str(tmp_path))
    index("../a.safetensors")
    with pytest.raises(CheckpointError, match="not a shard in its own folder"):
        fetch_weights(str(tmp_path))


def test_a_damaged_shard_is_named(folder, tmp_path):
    folder({"x.weight": "int8"})
    shard = tmp_path / "model.safetensors"
    assert stored_tensors(fetch_metadata(str(tmp_path))) == {"x.weight": "I8"}
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        stored_tensors(tmp_path)
    shard.write_text("version 1 of a git lfs pointer")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        stored_tensors(tmp_path)


def test_a_full_disk(monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", full)
    with pytest.raises(CheckpointError, match="the disk filled up"):
        hub._fetch("owner/name", None, ["config.json"])  # as the download's process does


def test_a_folder_has_no_revision(assessed, folder):
    with pytest.raises(ConfigError, match="a folder has none"):
        assessed(f"{folder()} model.revision=v2")
