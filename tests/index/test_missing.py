"""Shards that are missing, emptied or there twice."""

import glob
import gzip
import os
import re
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import torch_tfrecord as tfr
from tests.index.folders import write_folder
from tests.storage.reading import frames, no_warning, opened, payloads, read
from tests.storage.test_patterns import found, lay  # noqa: F401
from tests.support import FORMATS, encode, ids, open_numbered, write_numbered

READERS = {
    "dataset": opened,
    "read_records": tfr.read_records,
    "reshard": lambda files: tfr.reshard(files, "out/a"),
}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.parametrize("files", ["d", "d/t-*", "d/*", "*", "**", "*/t-0000[12]-*", ["d/t-00000-*", "d/t-*[13]-of-*"]])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_glob_or_folder_that_would_match_a_missing_shard_is_an_error(reader, files, indexed):
    os.remove(tfr.write_shards("d/t", payloads(8), num_shards=4)[1])
    if not indexed:
        os.remove("d/t.index.json")
    with pytest.raises(FileNotFoundError, match=r"d/t-00001-of-00004: this shard is missing.*list of files"):
        reader(files)
    assert not os.path.exists("out")


@pytest.mark.parametrize("format", FORMATS)
def test_a_series_of_any_format_on_any_store_must_be_whole(tmp_path, format):
    url = f"memory://{tmp_path}"
    fsspec.filesystem("memory").pipe({f"{url}/t-{n}-of-3.gz": gzip.compress(encode(format, [n])) for n in (0, 1)})
    with pytest.raises(FileNotFoundError, match=r"t-2-of-3\.gz: this shard is missing: 2 of a series of 3"):
        open_numbered(f"{url}/t-*", format, on_error="skip")


def test_two_shards_picked_from_a_series_of_1024_are_read():
    paths = tfr.write_shards("t", payloads(4), num_shards=4)
    Path("t.index.json").write_text(Path("t.index.json").read_text().replace("of-00004", "of-01024"))
    picked = [shutil.move(path, path.replace("00004", "01024")) for path in paths][:2]
    for gone in [], ["t-00002-of-01024", "t-00003-of-01024"]:
        list(map(os.remove, gone))
        with no_warning():
            for files in picked, "t-0000[01]-*", ["t-00000-*", "t-00001-*"]:
                assert read(opened(files, scan=False).indexed()[n] for n in range(2)) == payloads(2)


@pytest.mark.parametrize(
    "names",
    [
        ["d/t-1-of-2", "d/t-2-of-2"],
        ["d/t-00000-of-00002-9f3c.rec", "d/t-00001-of-00002-77ab.rec"],
        ["d/t-00000-of-00002.rec", "d/t-00001-of-00002.rec.gz"],
        ["d/t-0-of-1.test", "d/t-0-of-2.train", "d/t-1-of-2.train"],
        ["d/test-0-of-1", "d/train-0-of-2", "d/train-1-of-2"],
        ["d/day=1/t-0-of-1", "d/day=2/t-0-of-2", "d/day=2/t-1-of-2"],
        ["d/p-0-of-2-0-of-1", "d/p-1-of-2-0-of-2", "d/p-1-of-2-1-of-2"],
        ["d/best-100-of-99", "d/out-of-3"],
    ],
    ids=lambda names: names[0],
)
def test_whole_series_are_read_however_they_are_named(lay, names):  # noqa: F811
    lay(*names)
    with no_warning():
        assert found("d") == names


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["d/t-2-of-3", "d/t-3-of-3"], "d/t-1-of-3"),
        (["d/t-00001-of-00002"], "d/t-00000-of-00002"),
        (["d/k=1/t-0-of-2", "d/k=1/t-1-of-2", "d/k=2/t-0-of-2"], "d/k=2/t-1-of-2"),
        (["d/t-0-of-2.test", "d/t-1-of-2.test", "d/t-0-of-2.train"], "d/t-1-of-2.train"),
    ],
)
def test_the_missing_shard_is_named(lay, names, missing):  # noqa: F811
    lay(*names)
    with pytest.raises(FileNotFoundError) as caught:
        opened("d")
    assert caught.value.path == missing


@pytest.mark.parametrize("other", ["t-0-of-1", "t-1-of-2.gz"])
def test_two_series_under_one_prefix_are_an_error_unless_each_is_named(lay, other):  # noqa: F811
    lay("t-0-of-2", "t-1-of-2", other)
    for reader in READERS.values():
        with pytest.raises(tfr.DataError, match=r"another series than t-.*same prefix"):
            reader("t-*")
    assert found("t-*-of-2") == ["t-0-of-2", "t-1-of-2"]
    assert len(found(["t-*-of-2", other])) == 3


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.parametrize("store", ["", "local://{}/"])
@pytest.mark.parametrize(
    ("prefix", "files"),
    [
        ("d/p{}", "d/p*"),
        ("d/p{}", "d"),
        ("d/{}/t", "d/*/t-*"),
        ("d/{}/t", "d/**/t-*"),
        ("d/{}/t", "d/*"),
        ("d/k={}/t", "d"),
    ],
)
def test_a_part_that_only_its_index_tells_of_is_missed(tmp_path, reader, store, prefix, files):
    paths = [tfr.write_shards(prefix.format(part), payloads(2))[0] for part in range(3)]
    os.remove(paths[1])
    with pytest.raises(FileNotFoundError, match=rf"{paths[1]}: this shard is missing: .*index\.json lists it"):
        reader(store.format(tmp_path) + files)


@pytest.mark.parametrize("format", ["tfrecord", "csv", "text"])
@pytest.mark.parametrize("index", [None, "kept/i.json"])
def test_an_index_shows_what_is_missing_or_empty_until_it_is_renewed(run, tmp_path, format, index):
    files, flags = write_numbered(tmp_path, [2, 2, 2], format), ["--format", format, *(["-o", index] if index else [])]
    run("index", files, *flags)
    os.truncate("part-001", 0)
    with pytest.raises(tfr.CorruptRecordError, match="part-001: the file is empty"):
        open_numbered(files, format, index=index)
    os.remove("part-001")
    with pytest.raises(FileNotFoundError, match="part-001: this shard is missing"):
        open_numbered(files, format, index=index)
    with no_warning():
        assert ids(open_numbered("part-00[02]", format, index=index)) == [0, 1, 4, 5]
        run("index", files, *flags, "--allow-missing")
        assert ids(open_numbered(files, format, index=index)) == [0, 1, 4, 5]


def test_shards_that_are_indexed_but_were_compressed_or_moved_are_not_missing():
    first, _, third = tfr.write_shards("d/t", payloads(3), num_shards=3)
    Path(f"{first}.gz").write_bytes(gzip.compress(Path(first).read_bytes()))
    os.remove(first)
    assert read(opened("d")) == payloads(3)
    os.mkdir("e")
    shutil.move(third, "e")
    assert read(opened(["d", "e"])) == payloads(3)


def test_one_index_may_serve_folders_that_are_read_apart(run, lay):  # noqa: F811
    lay("train/train-1", "test/test-1")
    run("index", "train", "test", "-o", "all.json")
    assert len(opened("train", index="all.json", scan=False)) == 1


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("left", [0, 1])
def test_a_shard_that_has_lost_whole_records_is_an_error_however_it_is_named(reader, compression, left):
    paths = tfr.write_shards("t", payloads(40), num_shards=2, compression=compression)
    Path(paths[1]).write_bytes(frames(payloads(left)))
    for files in "t-*", "t@2", paths:
        with pytest.raises(tfr.CorruptRecordError, match=r"t-00001-of-00002.* 20 records"):
            reader(files)


def test_skipping_reads_the_rest_beside_an_emptied_shard():
    os.truncate(tfr.write_shards("t", payloads(4), num_shards=2)[1], 0)
    with pytest.warns(UserWarning, match="Skipped: t-00001-of-00002: the file is empty"):
        assert read(opened("t-*", on_error="skip")) == payloads(2)


def test_shards_that_were_written_empty_are_read():
    with no_warning():
        tfr.write_shards("t", payloads(1), num_shards=3)
        assert read(opened("t-*")) == payloads(1)


def test_other_programs_indexes_show_an_emptied_shard_too(tmp_path):
    folder = write_folder(tmp_path / "tfds", {"train": [2, 2]})
    os.truncate(folder / "numbers-train.tfrecord-00001-of-00002", 0)
    Path("a").write_bytes(b"")
    Path("a.idx").write_text("0 24\n")
    for files in folder, folder / "*train*", "a":
        with pytest.raises(tfr.CorruptRecordError, match="the file is empty"):
            opened(files)


def test_tfds_specs_are_not_lost_with_its_damaged_metadata(tmp_path):
    os.truncate(write_folder(tmp_path, {"train": [2]}) / "dataset_info.json", 9)
    with pytest.raises(tfr.FeatureError, match=r"dataset_info\.json: it is not valid JSON.*features="):
        tfr.TFRecordDataset("numbers-*")


def test_verify_lists_each_missing_shard_and_checks_the_rest(run, lay):  # noqa: F811
    lay("d/t-1-of-4", "d/t-3-of-4")
    report = run("verify", "d", "--json").json
    assert ([problem["path"] for problem in report["problems"]], report["records"]) == (["d/t-0-of-4", "d/t-2-of-4"], 2)


@pytest.mark.parametrize("kind", ["series", "indexed series", "indexed files"])
@pytest.mark.parametrize("expand", [glob.glob, lambda pattern: [pattern]], ids=["by a shell", "quoted"])
def test_the_command_takes_all_that_exist_for_a_glob(run, kind, expand):
    paths = tfr.write_shards("d/t", payloads(4), num_shards=4)
    if kind != "indexed series":
        os.remove("d/t.index.json")
    if kind == "indexed files":
        paths = [shutil.move(path, f"d/t-{name}") for path, name in zip(paths, "abcd", strict=True)]
        run("index", "d")
    tfr.write_shards("d/other", payloads(1))
    assert run("reshard", *paths[:2], "few/t").status == run("verify", *paths[:2]).status == 0
    os.remove(paths.pop(2))
    files = expand("d/t-*")
    assert run("verify", *paths[:2]).status == 0
    assert [problem["message"].count("is missing") for problem in run("verify", *files, "--json").json["problems"]] == [
        1
    ]
    for command in ("reshard", *files, "out/t"), ("index", *files):
        assert re.search("is missing.*--allow-missing", run(*command).error)
        assert run(*command, "--allow-missing").status == 0
    assert run("verify", *files, "--allow-missing").status == 0
    assert list(tfr.read_records("out")) == list(tfr.read_records(paths)) == [payloads(4)[n] for n in (0, 1, 3)]


def test_the_command_sees_a_lost_part_and_a_second_series_in_an_expanded_glob(run, lay):  # noqa: F811
    parts = [tfr.write_shards(f"d/p{part}", payloads(2))[0] for part in range(3)]
    os.remove(parts.pop())
    assert (run("verify", *parts).status, run("verify", parts[0]).status) == (1, 0)
    lay("t-0-of-2", "t-1-of-2", "t-0-of-1")
    assert run("verify", *glob.glob("t-*")).status == 1
    assert "another series" in run("reshard", *glob.glob("t-*"), "out/t", "--allow-missing").error
    assert run("reshard", *glob.glob("t-*-of-2"), "out/t").status == 0
    assert run("reshard", "t-*-of-2", "t-*-of-1", "out/t", "--json").json["records"] == 3


@pytest.mark.parametrize("files", ["t@3", "t-*", "tfds"])
def test_the_advice_for_a_gap_in_a_series_works(run, tmp_path, files):
    write_folder(tmp_path / "tfds", {"train": [1, 1, 1]})
    paths = sorted(glob.glob("tfds/*-of-*")) if files == "tfds" else tfr.write_shards("t", payloads(3), num_shards=3)
    os.remove(paths.pop(1))
    with pytest.raises(FileNotFoundError, match=r"pass a list of files, or a pattern that leaves it out\.$"):
        opened(files)
    assert len(read(opened(paths))) == len(read(opened(paths[0].replace("00000", "0000[02]")))) == 2
    assert "torch-tfrecord index" not in run("verify", *paths).out


def test_a_leftover_index_stops_only_a_pattern_that_names_nothing_else():
    tfr.write_shards("h/train", payloads(2))
    list(map(os.remove, tfr.write_shards("h/old", payloads(4), num_shards=2) + tfr.write_shards("g/old", payloads(1))))
    with no_warning():
        for files in "h", "h/*", "*/*":
            assert read(opened(files)) == payloads(2)
    with pytest.raises(FileNotFoundError, match="no shard matches"):
        opened(["h/train*", "h/old*"])


def test_the_advice_for_a_lost_part_works():
    os.remove([tfr.write_shards(f"d/p{part}", payloads(2))[0] for part in range(2)][1])
    with pytest.raises(FileNotFoundError, match=r"d/p1\.index\.json lists it.*delete that index"):
        opened("d")
    os.remove("d/p1.index.json")
    assert read(opened("d")) == payloads(2)


def test_gaps_in_two_folders_do_not_cancel_out(run):
    paths = [tfr.write_shards(f"day{day}/t", [b"%d" % day] * 2, num_shards=2) for day in range(2)]
    os.remove(paths[0].pop(1)), os.remove(paths[1].pop(0))
    for _ in "with indexes", "without":
        for reader in READERS.values():
            with pytest.raises(FileNotFoundError, match=r"day0/t-00001-of-00002: .* unless day1/.*a list of files"):
                reader("*/t-*")
        for files in paths[0] + paths[1], ["day0/t-00000-*", "day1/t-00001-*"]:
            assert read(opened(files)) == [b"0", b"1"]
        assert run("verify", *glob.glob("*/t-*")).status == 1
        list(map(os.remove, glob.glob("*/*.json")))
    run("index", "*/t-*", "--allow-missing", "-o", "all.json")
    assert read(opened("*/t-*", index="all.json")) == [b"0", b"1"]


def test_an_index_shows_that_one_series_is_spread_over_disks(run):
    os.mkdir("disk1")
    shutil.move(tfr.write_shards("disk0/t", payloads(2), num_shards=2)[1], "disk1")
    for _ in "on one disk", "on each":
        assert read(opened("*/t-*")) == payloads(2)
        assert run("verify", *glob.glob("*/t-*")).status == 0
        shutil.copy("disk0/t.index.json", "disk1")


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_the_index_of_a_series_that_is_spread_over_disks_is_fetched_once(tmp_path, monkeypatch, reader):
    os.mkdir("disk1")
    shutil.move(tfr.write_shards("disk0/t", payloads(2), num_shards=2)[1], "disk1")
    fetched, real = [], LocalFileSystem._open
    monkeypatch.setattr(
        LocalFileSystem,
        "_open",
        lambda system, path, *rest, **more: fetched.append(path) or real(system, path, *rest, **more),
    )
    reader(f"local://{tmp_path}/*/t-*")
    assert fetched.count(f"{tmp_path}/disk0/t.index.json") == 1


@pytest.mark.parametrize("change", ["gzip", "suffix", "prefix"])
def test_specs_outlive_compressing_or_renaming_the_shards(run, change):
    sample = {"a": np.arange(4, dtype="uint8").reshape(2, 2), "t": np.float64(0.1)}
    for path in map(Path, tfr.write_shards("d/t", [sample] * 2, num_shards=2)):
        name = {"gzip": f"{path.name}.gz", "suffix": f"{path.name}.tfrecord", "prefix": f"u{path.name}"}[change]
        path.with_name(name).write_bytes((gzip.compress if change == "gzip" else bytes)(path.read_bytes()))
        path.unlink()
    for files in "d", tfr.reshard("d", "out/t"), "d":
        got = [(one["a"].tolist(), one["t"].item()) for one in tfr.TFRecordDataset(files)]
        assert got == [([[0, 1], [2, 3]], 0.1)] * 2
        assert run("index", "d").status == 0


@pytest.mark.parametrize("files", ["tfds", "tfds/*train*", "tfds/numbers-train.tfrecord-00001-of-00002"])
def test_read_records_holds_a_tfds_shard_to_its_count(tmp_path, files):
    write_folder(tmp_path / "tfds", {"train": [2, 3]})
    assert len(list(tfr.read_records(files))) == (3 if "-of-" in files else 5)
    os.truncate("tfds/numbers-train.tfrecord-00001-of-00002", len(encode("tfrecord", [2])))
    with pytest.raises(tfr.DataError, match="3 records"):
        list(tfr.read_records(files))


def test_a_file_that_a_link_names_again_is_read_once(run, lay):  # noqa: F811
    lay("d/s1", "d/s2")
    shutil.copy("d/s2", "d/latest")
    run("index", "d")
    os.remove("d/latest")
    os.symlink("s2", "d/latest")
    with no_warning():
        assert found("d/*") == ["d/s1", "d/s2"]
        assert found("d/latest") == ["d/s2"]


def test_equal_shards_that_link_to_one_file_are_each_read(lay):  # noqa: F811
    lay("blobs/x", "d/t-0-of-4", "d/a")
    links = {"t-1-of-4": "../blobs/x", "t-2-of-4": "../blobs/x", "t-3-of-4": "t-0-of-4", "latest": "t-2-of-4"}
    for name, target in links.items():
        os.symlink(target, f"d/{name}")
    assert found("d") == ["d/a", "d/t-0-of-4", "blobs/x", "blobs/x", "d/t-0-of-4"]
