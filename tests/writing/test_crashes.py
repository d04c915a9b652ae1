import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tfrecord as tfr
from tests.support import frame
from tests.writing import faulty_writer
from tests.writing.faulty_writer import NEW

OLD = [b"old %d" % number for number in range(6)]
ERRORS = ["interrupt", "full disk", "file size"]


def attempts(fault, writer, root):
    """Each attempt's folder, and how it ended."""
    (root / "before").mkdir(exist_ok=True)
    command = [sys.executable, "-Wignore", faulty_writer.__file__, fault, writer, str(root)]
    endings = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert len(endings) > 5
    return [(root / str(step), ending) for step, ending in enumerate(endings)]


def contents(folder, pattern="*"):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.glob(pattern)}


def read(folder):
    return [sample["record"] for sample in tfr.TFRecordDataset(folder / "data-*", parse=False, scan=False)]


@pytest.mark.parametrize("fault", [*ERRORS, "kill"])
def test_a_file_is_the_old_one_or_the_whole_new_one(tmp_path, fault):
    old, new = (b"".join(map(frame, payloads)) for payloads in (OLD, NEW))
    (tmp_path / "before").mkdir()
    (tmp_path / "before" / "data").write_bytes(old)
    for folder, ending in attempts(fault, "file", tmp_path):
        found = contents(folder, "[!.]*" if fault == "kill" else "*")
        assert found == {"data": old if ending in ("raised", "killed") else new}


@pytest.mark.parametrize("old_per_shard", [None, 2, 3], ids=["nothing before", "other names", "same names"])
@pytest.mark.parametrize("fault", ERRORS)
def test_an_error_at_any_step_leaves_the_old_series_as_it_was(tmp_path, fault, old_per_shard):
    if old_per_shard:
        tfr.write_shards(tmp_path / "before" / "data", OLD, records_per_shard=old_per_shard)
    results = attempts(fault, "series", tmp_path)
    before, after = contents(tmp_path / "before"), contents(results[-1][0])
    for folder, ending in results:
        if contents(folder, "[!.]*") == after:
            assert ending != "raised" or fault == "interrupt"  # which may come during the tidying up
        else:
            assert (ending, contents(folder)) == ("raised", before), folder
    assert read(results[-1][0]) == NEW


@pytest.mark.parametrize("old_per_shard", [2, 3], ids=["other names", "same names"])
def test_a_kill_at_any_step_leaves_one_whole_series_or_a_refusal(tmp_path, old_per_shard):
    tfr.write_shards(tmp_path / "before" / "data", OLD, records_per_shard=old_per_shard)
    old, outcomes = contents(tmp_path / "before", "data-*"), []
    results = attempts("kill", "series", tmp_path)
    new = contents(results[-1][0], "data-*")
    for folder, _ in results:
        visible = contents(folder, "data-*")
        assert visible.items() <= old.items() or visible.items() <= new.items()
        try:
            outcomes.append(["old", "new"][[OLD, NEW].index(read(folder))])
        except tfr.DataError as error:
            outcomes.append("refused")
            assert "was killed" in str(error) or not visible
            assert old.items() <= (visible | contents(folder, ".*.partial/old/data-*")).items()
    assert list(dict.fromkeys(outcomes)) == ["old", "refused", "new"]

    folder, _ = results[outcomes.index("new") - 2]
    with pytest.warns(UserWarning, match=r"still take up space: .*\.partial"):
        tfr.write_shards(folder / "data", NEW)
    assert read(folder) == NEW


def test_a_writer_that_met_a_full_disk_names_the_file_and_never_completes(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as caught, tfr.TFRecordWriter(tmp_path / "a") as writer:
        writer.write(b"abc")
    assert (Path(caught.value.filename), os.listdir(tmp_path)) == (tmp_path / "a", [])
