import errno
import os
import shutil
from pathlib import Path
from urllib.parse import quote

import fsspec
import pytest

import torch_tfrecord as tfr
from tests.storage.reading import frames, no_warning, opened, read


@pytest.fixture
def lay(tmp_path, monkeypatch):
    """Writes files, each with its own name as its one record, below the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(frames([os.fsencode(name)]))

    return write


def found(files):
    return [os.fsdecode(record) for record in read(opened(files))]


@pytest.mark.parametrize("pattern", ["d/*", "d/a*", "d/a?", "d/[ab]*", "d/[!a]*", "d/[^a]*", "?/b"])
def test_globs_match_and_sort_as_in_tensorflow(tf, lay, tmp_path, pattern):
    lay("d/b", "d/a2", "d/a10", "d/_z", "d/B", "d/-g", "d/é", "e/b")
    pattern = f"{tmp_path}/{pattern}"
    expected = [os.path.relpath(path.decode()) for path in tf.io.matching_files(pattern).numpy()]
    assert found(pattern) == expected


PATTERNS = ["d/t-[^1]", "d/*/", "d/**-1", "d/**/t-*", "*/*/t-*", "d/", "d/k=*/*", "d/*é/t*", "d/v[1]/*", "d/v[[]1]/*"]


@pytest.mark.parametrize("store", ["memory", "watched", "zip", "tar", "tar with dots", "http"])
def test_a_pattern_picks_the_same_files_on_every_store(lay, tmp_path, monkeypatch, watched, web, store):
    names = ["d/t-1", "d/t-2", "d/k=1/t-3", "d/v[1]/t-4", "d/v1/t-5", "d/a é/t-6", "d/.hidden/t-7"]
    lay(*(f"h/{name}" for name in names))
    monkeypatch.chdir("h")
    if store == "memory":
        fsspec.filesystem("memory").put(".", str(tmp_path), recursive=True)
        url = f"memory://{tmp_path}/{{}}"
    elif store == "watched":
        watched(lambda *_: None)
        url = "watched://h/{}"
    elif store == "http":
        web.files = {quote(f"/{name}"): Path(name).read_bytes() for name in names}
        url = web.url + "/{}"
    else:
        kind, inside = store[:3], "." if "dots" in store else "d"
        url = f"{kind}://{{}}::{shutil.make_archive(tmp_path / 'all', kind, '.', inside)}"
    for pattern in PATTERNS[: -2 if store == "http" else None]:  # a URL spells brackets as %5B and %5D
        with no_warning():
            assert sorted(found(url.format(pattern))) == sorted(found(pattern)), pattern


@pytest.mark.parametrize("files", ["d/*/t", "d/*", "d/**/t", ["d/latest", "d/v2"], ["d/v2/t", "d/latest/t"]], ids=str)
def test_a_folder_that_a_link_names_again_is_read_once_under_its_own_name(lay, files):
    lay("d/v2/t")
    os.symlink("v2", "d/latest")
    with no_warning():
        assert [sample["_key"] for sample in opened(files, with_keys=True)] == ["d/v2/t:0"]


@pytest.mark.parametrize("pattern", ["d/*/t", "d/**/t", "d/**", "*/*/t*"])
def test_a_glob_does_not_pass_over_a_folder_that_it_may_not_enter(lay, monkeypatch, pattern):
    lay("d/a/t", "d/lost+found/.x")
    closed = ("lost+found/", "private/")
    monkeypatch.setattr(os, "access", lambda name, mode: not name.endswith(closed))  # permissions do not bind root
    assert found(pattern) == ["d/a/t"]
    lay("d/private/t")
    with pytest.raises(PermissionError, match="d/private/: access is refused"):
        found(pattern)


def test_every_way_to_name_files_gives_them_sorted(lay, tmp_path, monkeypatch):
    names = ["d/t-00000-of-00002.rec", "d/t-00001-of-00002.rec"]
    lay(*names)
    monkeypatch.setenv("HOME", str(tmp_path))
    ways = ["d", "d/", "*", "**", "d/t@2.rec", "~/d", f"file://{tmp_path}/d/*", tmp_path / "d", names[::-1]]
    with no_warning():
        for files in [*ways, (tmp_path / "d").iterdir(), ("d/*1-of-*", "d/*0-of-*")]:
            assert found(files) == names, files


@pytest.mark.parametrize("name", ["a b", "[x]", "a*", "what?", "me@2", "-rf", "_", "a:b", "é\n", "x=1", "\udcff"])
def test_odd_names_are_taken_as_they_are(lay, name):
    lay(f"{name}/{name}", f"{name}/z")
    assert found(f"{name}/{name}") == [f"{name}/{name}"]
    assert sorted(found(name)) == sorted(found(f"{name}/*")) == sorted([f"{name}/{name}", f"{name}/z"])


@pytest.mark.parametrize("files", ["out", "out/*", "out/**"])
def test_a_spark_folder_is_read_as_it_is(lay, files):
    data = ["out/day=1/hour=2/part-r-00000", "out/day=2/part-r-00000", "out/part-r-00000"]
    lay(*data, "out/_SUCCESS", "out/.part-r-00000.crc", "out/_committed_12", "out/day=2_$folder$", "out/.tmp/part")
    assert found(files) == data


@pytest.mark.parametrize("files", ["d", "d/*"])
def test_metadata_beside_the_shards_is_not_a_shard(lay, files):
    lay("d/part", "d/schema.pbtxt", "d/mixer.json")
    assert {
        sample["_key"] for sample in tfr.FixedLengthDataset(files, {"x": tfr.Raw("uint8", 22)}, with_keys=True)
    } == {"d/part:0"}
    lay("d/stats.json", "d/README.md", "d/LICENSE", "d/label_map.pbtxt", "d/config.yaml", "d/SHA256SUMS")
    assert found(files) == ["d/part"]


def test_other_subfolders_are_not_entered(lay):
    lay("d/part", "d/_temporary/0/part", "d/test/part")
    assert found("d") == ["d/part"]


def test_a_shells_expansion_may_include_metadata_but_a_hidden_folder_is_data(lay):
    lay("a", "_SUCCESS", ".cache/b", ".c")
    assert found(["a", "_SUCCESS", ".cache"]) == [".cache/b", "a"]
    assert found(".c") == [".c"]


def test_a_file_named_twice_is_read_once(lay, tmp_path):
    lay("a", "b")
    with pytest.warns(UserWarning, match="more than once"):
        assert found(["*", "./a", tmp_path / "a"]) == ["a", "b"]


def test_a_gap_in_a_spec_is_an_error(lay):
    lay("t-00000-of-00003", "t-00002-of-00003")
    with pytest.raises(tfr.DataError, match="t-00001-of-00003: this shard of t@3 is missing"):
        found("t@3")


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ("d/test-*", 'holds: "sub/", "train"'),
        ("d/tran", 'holds: "sub/", "train"'),
        (["d/train", "d/typo*"], "d/typo"),
        ("d/sub", 'holds: "_SUCCESS"'),
        ("e/*", 'no folder "e"'),
        ("d/train/*", 'no folder "d/train"'),
        ("*/x", "Check the pattern"),
        ("d/t@999999999999", "missing"),
        ([], "empty"),
        ("", "empty"),
    ],
)
def test_no_match_is_an_error_that_says_what_is_there(lay, files, advice):
    lay("d/train", "d/sub/_SUCCESS")
    with pytest.raises(tfr.DataError, match=advice) as caught:
        opened(files)
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(("make", "cause"), [(lambda name: os.symlink("gone", name), "link"), (os.mkfifo, "pipe")])
def test_what_is_not_a_file_is_an_error_only_if_it_is_asked_for(lay, make, cause):
    lay("t-00000-of-00001")
    make("odd")
    for files in ".", "*", "odd":
        with pytest.raises(tfr.DataError, match=f"odd: it is a {cause}"):
            opened(files)
    assert found("t@1") == found("t-*") == ["t-00000-of-00001"]


def test_a_glob_works_where_a_wildcard_is_no_valid_name_as_on_windows(lay, monkeypatch):
    def stat(name, real=os.stat, **options):
        if "*" in str(name):
            raise OSError(errno.EINVAL, "The filename, directory name, or volume label syntax is incorrect")
        return real(name, **options)

    lay("d/a")
    monkeypatch.setattr(os, "stat", stat)
    assert found("*/a*") == ["d/a"]


def test_relative_paths_outlive_a_change_of_folder(lay):
    lay("a", "elsewhere/a")
    dataset = opened("a")
    os.chdir("elsewhere")
    assert read(dataset) == [b"a"]
