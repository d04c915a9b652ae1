"""Indexes of CSV and text files."""

import itertools
import json
import os
import random

import pytest

import torch_tfrecord as tfr
from tests.storage.reading import no_warning
from tests.support import encode, ids, open_numbered, worker_iterator, write_numbered
from torch_tfrecord.storage.streams import Opener


def assert_distrusted(make, cause="other options"):
    with pytest.warns(UserWarning, match=f"index is ignored.*{cause}"):
        dataset = make(scan=False)
    with pytest.raises(TypeError, match="not counted"):
        len(dataset)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("format", ["csv", "text"])
def test_an_index_gives_the_length_and_the_order_of_a_scan(run, tmp_path, format, compression):
    files = write_numbered(tmp_path, [3000, 0, 30], format, compression)
    options = {"min_after_dequeue": 50, "rank": 1, "world_size": 3}
    scanned = open_numbered(files, format, scan=True, **options)
    assert run("index", files, "--format", format, "--json").json["indexes"][0]["records"] == 3030
    with no_warning():
        indexed = open_numbered(files, format, scan=False, **options)
    assert len(indexed) == 1010
    for worker in range(2):
        assert ids(worker_iterator(indexed, worker, 2)) == ids(worker_iterator(scanned, worker, 2))
    assert run("verify", files, "--format", format, "--json").json["indexes"] == [str(tmp_path / "shards.index.json")]


@pytest.mark.parametrize("format", ["csv", "text"])
def test_an_index_may_be_kept_elsewhere(run, tmp_path, format):
    files, index = write_numbered(tmp_path, [5, 6], format), tmp_path / "kept" / "i.json"
    assert run("index", files, "--format", format, "-o", index).status == 0
    view = open_numbered(files, format, scan=False, index=index).indexed()
    assert ids([view[7], view[0]]) == [7, 0]
    assert run("verify", files, "--format", format, "--index", index, "--json").json["indexes"] == [str(index)]
    with pytest.raises(tfr.DataError, match="lists none of the shards"):
        open_numbered(files, {"csv": "text", "text": "tfrecord"}[format], index=index)


@pytest.mark.parametrize("between", ["\n", "\r\n\r\n", "\n,\n", "\n\n,\n\n"])
@pytest.mark.filterwarnings("ignore:.*only delimiters")
def test_lines_that_are_passed_over_do_not_put_an_index_in_doubt(run, tmp_path, between):
    rng, path = random.Random(0), tmp_path / "a.csv"
    path.write_text("id,t\n" + "".join(f"{n},x" + rng.choice(["\n", between]) for n in range(3000)), newline="")
    assert run("index", path).status == 0
    for url, ranks, buffer in itertools.product([path, f"local://{path}"], [1, 7], [0, 20]):
        options = {"scan": False, "remainder": "keep", "world_size": ranks, "min_after_dequeue": buffer}
        found = [ids(tfr.CSVDataset(url, rank=rank, **options)) for rank in range(ranks)]
        assert sorted(itertools.chain(*found)) == list(range(3000))
    view = tfr.CSVDataset(path, scan=False).indexed()
    assert ids([view[n] for n in range(200)]) == list(range(200))


@pytest.mark.parametrize("changed", [["1,a\n", "2,abcdefghijklm\n", "3,abcdefghijklmnopq\n"], ["1," + "a" * 37 + "\n"]])
@pytest.mark.parametrize("place", [15_000, 29_990])
def test_ranks_notice_an_edit_that_keeps_the_size_and_moves_the_rows(run, tmp_path, changed, place):
    rows, path = [f"{n:07},abcdefghijk\n" for n in range(60_000)], tmp_path / "a.csv"
    rows[40_000:] = [row.replace("a", "a" * 20) for row in rows[40_000:]]  # so the file's checked middle lies later
    path.write_text("id,t\n" + "".join(rows))
    assert run("index", path).status == 0
    rows[place : place + 2] = changed
    path.write_text("id,t\n" + "".join(rows))
    with pytest.raises(tfr.DataError, match=r"should start at byte.*out of date"):
        for rank in range(2):
            list(tfr.CSVDataset(path, {"id": "int64"}, rank=rank, world_size=2, batch_size=1000))


def test_resuming_enters_the_file_midway(run, tmp_path, monkeypatch):
    files = write_numbered(tmp_path, [50_000], "csv")
    run("index", files, "--format", "csv")
    unbroken, resumed = (iter(open_numbered(files, "csv", scan=False, batch_size=1000)) for _ in range(2))
    for _ in range(45):
        next(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    starts, real = [], Opener.open
    monkeypatch.setattr(Opener, "local_file", lambda *_: None)
    monkeypatch.setattr(Opener, "open", lambda *given: starts.append(given[2]) or real(*given))
    assert ids(resumed) == list(range(45_000, 50_000))
    assert min(starts) > (tmp_path / "part-000").stat().st_size // 2


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"header": False, "record_defaults": [[""], [""]]}, ["--no-header"]),
        ({"skip_rows": 2, "header": False}, ["--skip-rows", 2, "--no-header"]),
        ({"quote": None}, ["--no-quote"]),
        ({"quote": "'"}, ["--quote", "'"]),
        ({"escape": "\\"}, ["--escape", "\\"]),
        ({"encoding": "cp1252"}, ["--encoding", "windows-1252"]),
        ({"delimiter": ";", "header": True}, ["--delimiter", ";", "--header"]),
        ({"delimiter": r"\s+", "header": True}, ["--delimiter", "whitespace", "--header"]),
        ({"short_rows": True}, ["--short-rows"]),
    ],
    ids=str,
)
def test_an_index_serves_only_the_options_that_it_was_made_with(run, tmp_path, options, flags):
    path = tmp_path / "a.csv"
    path.write_text("n,word\n" + "".join(f"{n},w{n}\n" for n in range(9)))
    rows = len(list(tfr.CSVDataset(path, **options)))
    run("index", path)
    assert_distrusted(lambda **more: tfr.CSVDataset(path, **options, **more))
    assert run("index", path, *flags).status == 0
    with no_warning():
        dataset = tfr.CSVDataset(path, scan=False, **options)
    assert len(dataset) == len(list(dataset)) == rows
    assert_distrusted(lambda **more: tfr.CSVDataset(path, **more))


def test_text_options_count_too(run, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("# title\na\nb\n", encoding="utf-16")
    run("index", path, "--encoding", "utf-16", "--skip-rows", 1)
    assert len(tfr.TextLineDataset(path, encoding="utf-16", skip_header_lines=1, scan=False)) == 2
    assert_distrusted(lambda **more: tfr.TextLineDataset(path, encoding="utf-16", **more))


def test_a_later_file_that_is_read_otherwise_is_noticed(run, tmp_path):
    (tmp_path / "a.csv").write_text("1,2\n3,4\n")
    (tmp_path / "b.csv").write_text("x,y\n5,6\n")
    run("index", tmp_path)
    features = {"x": "int64", "y": "int64"}
    assert_distrusted(lambda **more: tfr.CSVDataset(tmp_path, features, **more), r"b\.csv")


@pytest.mark.filterwarnings("ignore:.*holds only delimiters")
@pytest.mark.parametrize("bare", ["", ",\n"])
def test_one_index_serves_features_with_and_without_defaults(run, tmp_path, bare):
    (tmp_path / "a.csv").write_text(f"x,y\n1,2\n{bare}3,4\n")
    run("index", tmp_path)
    for spec, rows in ("int64", 2), (tfr.Fixed("int64", default=0), 2 + bool(bare)):
        dataset = tfr.CSVDataset(tmp_path, {"x": spec}, scan=False)
        assert len(dataset) == len(list(dataset)) == rows
    assert run("verify", tmp_path).status == 0


def test_a_table_read_as_lines_passes_over_its_index(run, tmp_path):
    (tmp_path / "a.csv").write_bytes(encode("csv", range(3)))
    run("index", tmp_path)
    with no_warning():
        assert len(tfr.TextLineDataset(tmp_path)) == 7


def test_an_edit_that_keeps_the_size_the_end_and_the_time_is_noticed(run, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a b\n" + "line\n" * 9)
    run("index", path)
    path.write_text("a\nb\n" + "line\n" * 9)
    os.utime(path, (0, 0))
    assert_distrusted(lambda **more: tfr.TextLineDataset(path, **more), "has changed")
    assert run("verify", path).status == 1


def test_a_bad_quote_stops_indexing(run, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,a\n" * 200 + '2,"b"c\n3,d\n')
    assert "line 202" in run("index", tmp_path).error
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize("as_release_1_1", [False, True], ids=["shards", "other_shards"])
def test_all_shards_are_listed_under_one_key_and_the_second_key_of_1_1_is_read(run, tmp_path, as_release_1_1):
    for format in "tfrecord", "csv":
        for name in "ab":
            (tmp_path / f"{name}.{format}").write_bytes(encode(format, range(3)))
        run("index", tmp_path / f"*.{format}")
    index = tmp_path / "shards.index.json"
    stored = json.loads(index.read_text())
    shards = stored["shards"]
    assert (list(stored), stored["version"]) == (["format", "version", "features", "shards"], 1)
    assert [shard["name"] for shard in shards] == ["a.csv", "a.tfrecord", "b.csv", "b.tfrecord"]
    if as_release_1_1:
        index.write_text(json.dumps(stored | {"shards": shards[1::2], "other_shards": shards[::2]}))
    for format in "tfrecord", "csv":
        with no_warning():
            assert len(open_numbered(tmp_path / f"*.{format}", format, scan=False)) == 6
