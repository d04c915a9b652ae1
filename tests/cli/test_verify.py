import json
import os

import pytest

import torch_tfrecord as tfr
from tests.support import encode, write_numbered


def offset_of(number):
    return len(encode("tfrecord", range(number)))


def flip(path, *offsets):
    data = bytearray(path.read_bytes())
    for offset in offsets:
        data[offset] ^= 1
    path.write_bytes(data)


def problems(result):
    assert (result.status, result.json["ok"]) == (1, False)
    return result.json["problems"]


@pytest.fixture
def indexed(tmp_path):
    tfr.write_shards(tmp_path / "a", ({"id": n} for n in range(10, 40)), records_per_shard=10)
    return tmp_path / "a.index.json"


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_intact_shards_pass(run, tmp_path, compression):
    result = run("verify", write_numbered(tmp_path, [5, 0, 7], compression=compression))
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("OK: 12 intact records in 3 shards")


def test_every_flipped_byte_is_found_at_its_record(run, tmp_path):
    path = tmp_path / "a"
    for offset in range(offset_of(1), offset_of(2)):
        path.write_bytes(encode("tfrecord", range(3)))
        flip(path, offset)
        assert [(p["record"], p["offset"]) for p in problems(run("verify", path, "--json"))] == [(1, offset_of(1))]


def test_each_damaged_place_is_listed(run, tmp_path):
    write_numbered(tmp_path, [20, 5, 5])
    flip(tmp_path / "part-000", offset_of(3) + 15, offset_of(9), offset_of(15) + 15)
    os.truncate(tmp_path / "part-002", 5)
    result = run("verify", tmp_path, "--json")
    places = [(os.path.basename(p["path"]), p["record"], p["offset"]) for p in problems(result)]
    assert places == [*(("part-000", n, offset_of(n)) for n in (3, 9, 15)), ("part-002", 0, 0)]
    assert result.json["records"] == 22
    assert len(run("verify", tmp_path).out.splitlines()) == 5


def test_a_gzip_file_without_its_trailer_fails(run, tmp_path):
    write_numbered(tmp_path, [5], compression="gzip")
    os.truncate(tmp_path / "part-000", (tmp_path / "part-000").stat().st_size - 4)
    assert problems(run("verify", tmp_path, "--json"))


def test_a_right_index_passes(run, indexed):
    result = run("verify", indexed.parent, "--json")
    assert (result.status, result.json["indexes"]) == (0, [str(indexed)])


@pytest.mark.parametrize("fault", ["count", "offset", "tail", "size", "syntax"])
def test_a_wrong_index_fails_until_it_is_renewed(run, indexed, fault):
    stored = json.loads(indexed.read_text())
    shard = stored["shards"][1]
    if fault == "count":
        shard["records"], shard["offsets"] = 9, shard["offsets"][:9]
    elif fault == "offset":
        shard["offsets"][4] += 1
    elif fault == "tail":
        shard["tail"] = "00" * 8
    elif fault == "size":
        shard["size"] += 1
    indexed.write_text(json.dumps(stored)[: -5 if fault == "syntax" else None])
    (problem,) = problems(run("verify", indexed.parent, "--json"))
    assert problem["path"] == str(indexed) and "torch-tfrecord index" in problem["message"]
    assert run("index", indexed.parent).status == 0
    assert run("verify", indexed.parent).status == 0


def test_a_shard_that_the_index_lists_must_exist(run, indexed):
    assert run("verify", indexed.parent / "a-00000-of-00003").status == 0
    (indexed.parent / "a-00001-of-00003").unlink()
    (problem,) = problems(run("verify", indexed.parent, "--json"))
    assert problem["path"].endswith("a-00001-of-00003")


def test_a_wrong_offset_list_fails(run, tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(encode("tfrecord", range(2)))
    first, size = offset_of(1), offset_of(2)
    (tmp_path / "a.idx").write_text(f"0 {first}\n{first} {size - first}\n")
    assert run("verify", tmp_path).status == 0
    (tmp_path / "a.idx").write_text(f"0 {first + 1}\n{first + 1} {size - first - 1}\n")
    assert [p["path"] for p in problems(run("verify", tmp_path, "--json"))] == [str(tmp_path / "a.idx")]


def test_bad_csv_rows_are_listed_by_line(run, tmp_path):
    rows = ["a,b", *(f"{n},0.5" for n in range(50))]
    rows[10], rows[30] = "1,2,3", "1,oops"
    (tmp_path / "a.csv").write_text("\n".join(rows))
    first, second = problems(run("verify", tmp_path, "--json"))
    assert "line 11" in first["message"] and "line 31" in second["message"]


def test_very_many_bad_csv_rows_are_counted(run, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "1,2\n" * 500 + "1,2,3\n" * 150)
    found = problems(run("verify", tmp_path, "--json"))
    assert len(found) == 101 and "50 more" in found[-1]["message"]


def test_a_partial_fixed_length_record_fails(run, tmp_path):
    (tmp_path / "a").write_bytes(bytes(25))
    assert [(p["record"], p["offset"]) for p in problems(run("verify", tmp_path, "--record-bytes", 10, "--json"))] == [
        (2, 20)
    ]
