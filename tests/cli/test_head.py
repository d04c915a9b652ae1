import base64
import json
import math

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import encode, frame, open_numbered, write_numbered


def lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_the_first_samples_come_across_shards(run, tmp_path):
    found = lines(run("head", write_numbered(tmp_path, [2, 0, 5]), "-n", 4, "--json"))
    assert [sample["id"] for sample in found] == [0, 1, 2, 3]
    assert found[3]["_key"] == f"{tmp_path / 'part-002'}:1"
    assert len(lines(run("head", tmp_path, "-n", 100, "--json"))) == 7


def test_control_characters_are_escaped(run, tmp_path):
    nasty = "\x1b]0;title\x07\r\n\x9b\u202e"
    tfr.write_shards(tmp_path / "a\x1b", [{nasty: nasty, "bytes": nasty.encode(), "list": [nasty, "猫"]}])
    for flags in [], ["--full"], ["--json"]:
        out = run("head", tmp_path, *flags).out
        assert all(line.isprintable() for line in out.split("\n"))
        assert len(out.splitlines()) == (1 if "--json" in flags else 4)
    assert "猫" in run("head", tmp_path).out


def test_long_values_are_shortened_unless_asked_for(run, tmp_path):
    sample = {"text": "a" * 999 + "z", "blob": bytes(5000), "grid": np.arange(600).reshape(20, 30), "words": ["w"] * 50}
    tfr.write_shards(tmp_path / "a", [sample])
    short, full = run("head", tmp_path).out, run("head", tmp_path, "--full").out
    assert len(short) < 700
    assert all(told in short for told in ("1,000 characters", "5,000 bytes", "int64 [20, 30]", "50 items"))
    assert sample["text"] in full and "598, 599]" in full


def test_json_holds_the_values_exactly(run, tmp_path):
    sample = {"big": -(2**63), "x": [0.1, math.nan, -math.inf], "blob": b"\xff\0", "z": np.array([1 + 2j], "complex64")}
    tfr.write_shards(
        tmp_path / "a", [sample | {"steps": [[1], [], [2, 3]]}], features={"steps": tfr.Sequence(tfr.VarLen("int64"))}
    )
    (found,) = lines(run("head", tmp_path, "--json"))
    assert (found["big"], found["x"], found["z"]) == (-(2**63), [0.1, "NaN", "-Infinity"], [[1, 2]])
    assert (base64.b64decode(found["blob"]), found["steps"]) == (b"\xff\0", [[1], [], [2, 3]])


def test_other_payloads_come_as_bytes(run, tmp_path):
    (tmp_path / "a").write_bytes(frame(b"\xffone") + frame(b"\xfftwo"))
    result = run("head", tmp_path)
    assert result.status == 0
    assert r"b'\xfftwo'" in result.out and "parse=False" in result.err


def test_samples_before_a_damage_are_printed(run, tmp_path):
    (tmp_path / "a").write_bytes(encode("tfrecord", range(3))[:-1])
    assert run("head", tmp_path, "-n", 2).status == 0
    result = run("head", tmp_path, "--json")
    assert [sample["id"] for sample in lines(result)] == [0, 1]
    assert "record 2" in result.error


@pytest.mark.parametrize(
    ("format", "flags", "expected"),
    [
        ("csv", "--format csv", {"id": 1, "note": "a\nb"}),
        ("text", "--format text --skip-rows 1", {"line": "2"}),
        ("fixed", "--record-bytes 8 --header-bytes 4", {"record": [1, 0, 0, 0, 0, 0, 0, 0]}),
    ],
)
def test_other_formats(run, tmp_path, format, flags, expected):
    second = lines(run("head", write_numbered(tmp_path, [3], format), *flags.split(), "--json"))[1]
    assert second == {"_key": f"{tmp_path / 'part-000'}:1"} | expected


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("format", ["tfrecord", "csv", "text", "fixed"])
def test_a_key_shows_its_record(run, tmp_path, format, compression):
    dataset = open_numbered(write_numbered(tmp_path, [30, 40], format, compression), format, with_keys=True)
    keys = [sample["_key"] for sample in dataset]
    flags = ["--record-bytes", 8, "--header-bytes", 4] if format == "fixed" else ["--format", format]
    found = lines(run("head", keys[69], keys[0], keys[41], "--json", *flags))
    assert [sample["_key"] for sample in found] == [keys[69], keys[0], keys[41]]
    assert [int(sample.get("record", [sample.get("id", sample.get("line"))])[0]) for sample in found] == [69, 0, 41]
    assert [sample["_key"] for sample in lines(run("head", keys[28], "-n", 5, "--json", *flags))] == keys[28:30]
    assert "no record 40: the shard has 40" in run("head", tmp_path / "part-001:40", *flags).error
    assert "no record 999: the shard has 40" in run("head", tmp_path / "part-001:999", *flags).error


def test_a_key_has_the_specs_of_the_index_and_passes_over_earlier_damage(run, tmp_path):
    samples = ({"x": np.full((2, 2), number, np.float16)} for number in range(9))
    _, second, _ = tfr.write_shards(tmp_path / "a", samples, records_per_shard=3)
    with open(second, "r+b") as file:
        file.seek(20)
        file.write(b"?")
    assert run("head", f"{second}:2", "--json").json["x"] == [[5, 5], [5, 5]]
    assert "record 0" in run("head", f"{second}:0").error


def test_a_file_whose_name_looks_like_a_key_is_a_file(run, tmp_path):
    (tmp_path / "12:30").write_bytes(encode("tfrecord", range(5)))
    assert [sample["id"] for sample in lines(run("head", tmp_path / "12:30", "--json"))] == [0, 1, 2]
    assert run("head", tmp_path / "12:30:4", "--json").json["id"] == 4
    assert "only files, or only keys" in run("head", tmp_path / "12:30:4", tmp_path / "12:30").error
