import builtins
import gzip
import io
import json
import os
import shutil
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import tqdm

import torch_tfrecord as tfr
from tests.storage.reading import frames, no_warning, opened, payloads, read
from tests.support import worker_iterator
from torch_tfrecord.index import scan
from torch_tfrecord.index.files import MAX_INDEX_BYTES

RECORDS = [b"%d" % number * (number % 5 + 1) for number in range(30)]
VERSION_1 = Path(__file__).parents[1] / "storage" / "version_1"


@pytest.fixture
def series(tmp_path):
    return tfr.write_shards(tmp_path / "a", RECORDS, records_per_shard=20)


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def offset_list(records):
    """As DALI's tfrecord2idx and the tfrecord package write it."""
    sizes = [len(record) + 16 for record in records]
    return "".join(f"{end - size} {size}\n" for end, size in zip(accumulate(sizes), sizes, strict=True))


def by_three_workers(dataset):
    return [record for worker in range(3) for record in read(worker_iterator(dataset, worker, 3))]


def assert_counted(files, records=RECORDS, **options):
    with no_warning():
        dataset = opened(files, **{"scan": False} | options)
    assert len(dataset) == len(records)
    assert sorted(by_three_workers(dataset)) == sorted(records)


def assert_uncounted(files, **options):
    with pytest.raises(TypeError, match=r"scan=True.*torch-tfrecord index"):
        len(opened(files, **options))


def assert_ignored(files, cause, records=RECORDS):
    with pytest.warns(UserWarning, match=cause):
        assert_uncounted(files, scan=False)
    with pytest.warns(UserWarning, match=cause):
        dataset = opened(files)
    assert (len(dataset), read(dataset)) == (len(records), records)


@pytest.mark.parametrize("name", ["plain", "gzip"])
def test_shards_and_an_index_of_version_1_keep_opening(name):
    """These files are what release 1.0.0 wrote. Never write them again."""
    with no_warning():
        dataset = tfr.TFRecordDataset(VERSION_1 / f"{name}-*", scan=False)
    assert len(dataset) == 5
    for n, sample in enumerate(dataset):
        tensors = {
            "label": torch.tensor(n),
            "raw": torch.full((2, 2), n, dtype=torch.int16),
            "exact": torch.tensor(n / 3, dtype=torch.float64),
            "tokens": torch.arange(n),
            "shaped": torch.full((n + 1, n + 2), n, dtype=torch.uint8),
            "image": torch.full((1, 2, 3), n, dtype=torch.uint8),
            "xy": torch.tensor([n, 0.5]),
            "steps": torch.tensor([[n, 1]] * (n + 1)),
            "weight": torch.tensor(float("inf")),
        }
        torch.testing.assert_close({key: sample[key] for key in tensors}, tensors, rtol=0, atol=0)
        assert (sample["text"], sample["tag"]) == (f"é{n}", b"\xff")
    assert n == 4


def test_an_index_counts_any_of_its_shards_wherever_the_folder_moves(tmp_path, series):
    shutil.copytree(tmp_path, tmp_path / "moved", ignore=shutil.ignore_patterns("moved"))
    for path in (tmp_path / "moved").glob("a-*"):
        os.utime(path, (2**31, 2**31))
    assert_counted(tmp_path / "moved")
    assert_counted(series[1], RECORDS[20:])


def test_an_index_spares_the_constructor_from_opening_shards(series, monkeypatch):
    names, real = [], open
    monkeypatch.setattr(builtins, "open", lambda name, *rest, **more: names.append(name) or real(name, *rest, **more))
    assert len(opened(series)) == 30
    assert not set(names) & set(series)


def test_reading_writes_nothing_so_a_read_only_folder_works(tmp_path):
    (tmp_path / "a").write_bytes(frames(RECORDS))
    tmp_path.chmod(0o555)
    os.utime(tmp_path, (0, 0))  # for root, whom the mode does not stop
    assert_counted(tmp_path, scan=True)
    assert (os.listdir(tmp_path), tmp_path.stat().st_mtime) == (["a"], 0)


@pytest.mark.parametrize("index", ["kept/b.index.json", "kept/*.json", "kept", ["kept/b.index.json"]])
def test_an_index_may_be_kept_elsewhere(tmp_path, series, monkeypatch, index):
    monkeypatch.chdir(tmp_path)
    os.renames("a.index.json", "kept/b.index.json")
    assert_uncounted(series, scan=False)
    assert_counted(series, index=index)


def test_an_index_argument_that_is_of_no_use_is_an_error(tmp_path, series):
    tfr.write_shards(tmp_path / "b", RECORDS)
    with pytest.raises(tfr.DataError, match="lists none of the shards"):
        opened(series, index=tmp_path / "b.index.json")
    with pytest.raises(FileNotFoundError, match=r"c\.index\.json"):
        opened(series, index=tmp_path / "c.index.json")


def test_an_index_is_ignored_for_a_shard_that_has_grown(series):
    Path(series[1]).write_bytes(frames(RECORDS[20:] * 2))
    cause = r"a\.index\.json: this index is ignored, because it gives .* 10 records"
    assert_ignored(series, cause, RECORDS + RECORDS[20:])


@pytest.mark.parametrize("newer", [True, False])
@pytest.mark.parametrize(("kept", "cause"), [(0, "should start at byte 432"), (9, "more than 10 records")])
def test_an_index_is_ignored_for_another_shard_of_the_same_size(tmp_path, newer, kept, cause):
    records = payloads(kept, size=32) + payloads(20 - 2 * kept)
    (path,) = tfr.write_shards(tmp_path / "a", payloads(10, size=32))
    Path(path).write_bytes(frames(records))
    os.utime(path, (2**31 * newer,) * 2)
    if newer:
        assert_ignored(path, "has changed", records)
    else:
        with pytest.raises(tfr.DataError, match=rf"{cause}. If .*a\.index\.json is out of date"):
            read(opened(path))


def test_a_cut_shard_does_not_cost_its_series_the_features(tmp_path):
    samples = [{"x": torch.full((2, 2), n, dtype=torch.uint8)} for n in range(9)]
    paths = tfr.write_shards(tmp_path / "a", samples, records_per_shard=3)
    os.truncate(paths[1], os.path.getsize(paths[1]) - 1)
    with pytest.warns(UserWarning, match="Skipped"):
        found = [dict(sample) for sample in tfr.TFRecordDataset(paths, on_error="skip")]
    torch.testing.assert_close(found, samples[:5] + samples[6:])


def test_features_of_an_index_that_matches_nothing_are_not_used(tmp_path):
    (path,) = tfr.write_shards(tmp_path / "a", [{"old": 1}])
    with tfr.TFRecordWriter(path) as writer:
        writer.write({"newer": 1})
    with pytest.warns(UserWarning, match="index is ignored"):
        assert list(tfr.TFRecordDataset(path).features) == ["newer"]


@pytest.mark.parametrize(
    "change",
    [{"records": -1}, {"records": 21}, {"records": "20"}, {"records": 0, "offsets": []}, {"stride": 0}, {"name": 1}],
    ids=str,
)
def test_an_index_that_contradicts_itself_is_ignored(tmp_path, series, change):
    edit(tmp_path / "a.index.json", lambda stored: stored["shards"][0].update(change))
    assert_ignored(series, "ignored, because it is damaged")


@pytest.mark.parametrize("text", [b"", b'{"format": "torch_tfrecord.index", "ver', b"\xff\0", b"[" * 100_000], ids=len)
def test_an_index_that_is_not_json_is_ignored(tmp_path, series, text):
    (tmp_path / "a.index.json").write_bytes(text)
    assert_ignored(series, "ignored, because it is damaged")


def test_an_oversized_index_is_ignored_unread(tmp_path, series):
    os.truncate(tmp_path / "a.index.json", MAX_INDEX_BYTES + 1)
    assert_ignored(series, "larger than 128 MiB")


@pytest.mark.parametrize("claim", [29, 31])
def test_a_wrong_count_that_looks_right_is_an_error_when_the_shard_is_read(tmp_path, claim):
    tfr.write_shards(tmp_path / "a", RECORDS, compression="gzip")
    edit(tmp_path / "a.index.json", lambda stored: stored["shards"][0].update(records=claim))
    with pytest.raises(tfr.DataError, match=r"a\.index\.json is out of date"):
        by_three_workers(opened(tmp_path))


def test_a_shard_that_is_said_to_be_empty_is_looked_into(tmp_path):
    tfr.write_shards(tmp_path / "a", RECORDS[:3], compression="gzip")
    edit(tmp_path / "a.index.json", lambda stored: stored["shards"][0].update(records=0))
    with pytest.warns(UserWarning, match="0 records, but it holds 3"):
        assert read(opened(tmp_path)) == RECORDS[:3]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_offsets_that_lead_to_other_records_are_an_error(tmp_path, on_error):
    tfr.write_shards(tmp_path / "a", payloads(30))
    edit(tmp_path / "a.index.json", lambda stored: stored["shards"][0].update(stride=10, offsets=[0, 264, 480]))
    with pytest.raises(tfr.DataError, match="should start at byte 264"):
        by_three_workers(opened(tmp_path, on_error=on_error))


def test_a_newer_index_asks_for_an_upgrade_but_does_not_block_other_shards(tmp_path, series):
    other = tfr.write_shards(tmp_path / "b", RECORDS)
    edit(tmp_path / "a.index.json", lambda stored: stored.update(version=2, shards=None))
    with pytest.raises(tfr.DataError, match=r"a\.index\.json: .*version 2.*Upgrade"):
        opened(series)
    with pytest.warns(UserWarning, match="Upgrade"):
        assert len(opened(other, scan=False)) == 30


def test_unknown_keys_and_other_programs_indexes_are_passed_over(tmp_path, series):
    edit(tmp_path / "a.index.json", lambda stored: stored.update(later=1) or stored["shards"][0].update(later=1))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    assert_counted(tmp_path)


@pytest.mark.parametrize("name", ["a.idx", "a.index", "a.tfindex", "a.tfrecord.idx"])
def test_an_offset_list_beside_a_shard_counts_it(tmp_path, name):
    (tmp_path / "a.tfrecord").write_bytes(frames(RECORDS))
    (tmp_path / name).write_text(offset_list(RECORDS))
    assert_counted(tmp_path)


@pytest.mark.parametrize("names", [("p0.idx", "p1.idx"), ("x.txt", "y.txt")], ids=["by name", "in order"])
def test_offset_lists_may_be_kept_elsewhere(tmp_path, names):
    (tmp_path / "lists").mkdir()
    for number, part in enumerate([RECORDS[:20], RECORDS[20:]]):
        (tmp_path / f"p{number}").write_bytes(frames(part))
        (tmp_path / "lists" / names[number]).write_text(offset_list(part))
    assert_counted(tmp_path, index=tmp_path / "lists" / "*")


@pytest.mark.parametrize(
    "text",
    [offset_list(RECORDS[:-1]), offset_list(RECORDS).split("\n", 1)[1], "0 17 3", "0 x", "0 " + "9" * 30, ""],
    ids=["short", "headless", "odd", "words", "huge", "empty"],
)
def test_an_offset_list_that_does_not_tile_its_shard_is_ignored(tmp_path, text):
    (tmp_path / "a").write_bytes(frames(RECORDS))
    (tmp_path / "a.idx").write_text(text)
    assert_ignored(tmp_path, r"a\.idx: this index is ignored")


def test_an_offset_list_of_another_shard_of_the_same_size_is_an_error(tmp_path):
    (tmp_path / "a").write_bytes(frames(RECORDS))
    (tmp_path / "a.idx").write_text(offset_list(sorted(RECORDS, key=len)))
    with pytest.raises(tfr.DataError, match=r"a\.idx is out of date"):
        by_three_workers(opened(tmp_path))


def test_dalis_own_index_is_understood(tmp_path, real_data):
    index = real_data / "tfrecord" / "dali-index-only" / "train.idx"
    records = [bytes(int(line.split()[1]) - 16) for line in index.read_text().splitlines()]
    (tmp_path / "train").write_bytes(frames(records))
    assert_counted(tmp_path, records, index=index)


def test_real_tfds_metadata_gives_counts(real_data):
    with no_warning():
        assert len(opened(real_data / "tfds/mnist/3.0.1", split="test", scan=False)) == 10_000
        assert len(opened(real_data / "tfds/bridge_dataset/1.0.0/*train*", scan=False)) == 25


def tfds_folder(folder, **train):
    parts = {"train.tfrecord-00000-of-00002": RECORDS[:20], "train.tfrecord-00001-of-00002": RECORDS[20:]}
    for name, records in (parts | {"test.tfrecord-00000-of-00001": [b"test"]}).items():
        (folder / f"d-{name}").write_bytes(frames(records))
    train = {"name": "train", "shardLengths": ["20", "10"], "numBytes": str(sum(map(len, RECORDS)))} | train
    info = {"name": "d", "splits": [train, {"name": "test", "shardLengths": ["1"]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def test_a_tfds_folder_needs_a_split_and_all_its_shards(tmp_path):
    assert_counted(tfds_folder(tmp_path), split="train")
    for split in None, "valid":
        with pytest.raises(tfr.DataError, match='split= as one of: "train", "test"'):
            opened(tmp_path, split=split)
    with pytest.raises(tfr.DataError, match="split= needs the one TFDS folder"):
        opened(tmp_path / "d-*", split="train")
    (tmp_path / "d-train.tfrecord-00001-of-00002").unlink()
    with pytest.raises(tfr.DataError, match='00001-of-00002: this shard of split "train" is missing'):
        opened(tmp_path, split="train")


def test_tfds_metadata_that_does_not_match_is_not_trusted(tmp_path):
    assert_ignored(tfds_folder(tmp_path, numBytes="7") / "d-train*", r"dataset_info\.json: this index is ignored")
    tfds_folder(tmp_path, shardLengths=["19", "11"])
    with pytest.warns(UserWarning, match="That count is ignored"):
        assert read(opened(tmp_path, split="train")) == RECORDS
    with pytest.raises(tfr.DataError, match=r"dataset_info\.json is out of date"):
        read(opened(tmp_path, split="train", scan=False))
    (tmp_path / "dataset_info.json").write_text("{")
    assert_ignored(tmp_path / "d-train*", "not valid JSON")


@pytest.mark.parametrize(("compress", "limit"), [(bytes, "PLAIN_LIMIT"), (gzip.compress, "COMPRESSED_LIMIT")])
def test_only_small_data_is_scanned_unasked(tmp_path, monkeypatch, compress, limit):
    size = (tmp_path / "a").write_bytes(compress(frames(RECORDS)))
    monkeypatch.setattr(scan, limit, size)
    assert_counted(tmp_path, scan=None)
    assert_uncounted(tmp_path, scan=False)
    monkeypatch.setattr(scan, limit, size - 1)
    assert_uncounted(tmp_path)
    assert_counted(tmp_path, scan=True)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_scan_shows_a_progress_bar_on_a_terminal_only(tmp_path, monkeypatch, terminal):
    screen, bar = io.StringIO(), partial(tqdm.tqdm, mininterval=0, miniters=1)
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    (tmp_path / "a").write_bytes(frames(RECORDS))
    opened(tmp_path)
    assert "Counting records: 100%" in screen.getvalue() if terminal else not screen.getvalue()


@pytest.mark.parametrize("change", [{"new": 1}, {"type": "New"}])
def test_unknown_features_leave_the_counts(tmp_path, change):
    paths = tfr.write_shards(tmp_path / "a", [{"x": 1}] * 3)
    edit(tmp_path / "a.index.json", lambda stored: stored["features"]["x"].update(change))
    with pytest.warns(UserWarning, match="Upgrade"):
        assert len(tfr.TFRecordDataset(paths, {"x": "int64"}, scan=False)) == 3
    with pytest.raises(tfr.FeatureError, match=r"Upgrade.*features="):
        tfr.TFRecordDataset(paths)


@pytest.mark.parametrize("fault", ["the index is cut", "the shard has grown"])
def test_specs_that_are_lost_with_an_index_must_be_declared(tmp_path, fault):
    (path,) = tfr.write_shards(tmp_path / "a", [{"x": torch.ones(2, 2, dtype=torch.uint8)}])
    if fault == "the index is cut":
        os.truncate(tmp_path / "a.index.json", 50)
    else:
        Path(path).write_bytes(Path(path).read_bytes() * 2)
    for call in tfr.TFRecordDataset, partial(tfr.reshard, prefix=tmp_path / "out"):
        with pytest.raises(tfr.FeatureError, match=r"a\.index\.json: this index is ignored.*features="):
            call(path)
    with pytest.warns(UserWarning, match="index is ignored"):
        assert next(iter(tfr.TFRecordDataset(path, {"x": tfr.Raw("uint8", (2, 2))})))["x"].tolist() == [[1, 1]] * 2


def test_indexing_does_not_drop_specs_that_some_shards_need(run, tmp_path):
    samples = [{"x": torch.ones(2, 2, dtype=torch.uint8)}] * 2
    _, second = tfr.write_shards(tmp_path / "a", samples, records_per_shard=1)
    before = (tmp_path / "a.index.json").read_bytes()
    with tfr.TFRecordWriter(second) as writer:
        writer.write({"another name": 1})
    assert "differ in their features" in run("index", tmp_path).error
    assert (tmp_path / "a.index.json").read_bytes() == before
