"""Writing through s3fs to moto's server on loopback, and to fsspec's other kinds of file system."""

import itertools
import json
import os
import signal
import subprocess
import sys
import uuid

import fsspec
import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.storage.test_remote import client_options, server  # noqa: F401
from tests.support import frame
from torch_tfrecord.cli.main import main
from torch_tfrecord.writing import writer as writing

OLD, NEW = ([b"%s %d" % (age, number) for number in range(6)] for age in (b"old", b"new"))


class Bucket:
    def __init__(self, port):
        self.url, self.options = f"s3://b{uuid.uuid4().hex}", client_options(port)
        self.system = fsspec.filesystem("s3", **self.options, use_listings_cache=False)
        self.system.mkdir(self.url)

    def contents(self, folder=""):
        names = self.system.find(f"{self.url}/{folder}")
        return {name.split("/", 1)[1].removeprefix(folder): self.system.cat_file(name) for name in names}

    def fill(self, folder, contents):
        for name, data in contents.items():
            self.system.pipe_file(f"{self.url}/{folder}{name}", data)

    def read(self, pattern):
        dataset = tfr.TFRecordDataset(f"{self.url}/{pattern}", parse=False, storage_options=self.options)
        return [sample["record"] for sample in dataset]


@pytest.fixture
def bucket(server):  # noqa: F811
    return Bucket(server)


def test_shards_are_those_of_a_disk_and_replace_the_earlier_ones(bucket, tmp_path):
    samples = [{"id": number, "x": np.full(3, number, np.uint8)} for number in range(10)]
    tfr.write_shards(f"{bucket.url}/data/a", OLD, num_shards=2, storage_options=bucket.options)
    options = {"num_shards": 3, "compression": "gzip", "threads": 2}
    paths = tfr.write_shards(f"{bucket.url}/data/a", iter(samples), storage_options=bucket.options, **options)
    assert paths == [f"{bucket.url}/data/a-0000{number}-of-00003" for number in range(3)]
    tfr.write_shards(tmp_path / "a", samples, **options)
    assert bucket.contents("data/") == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(tfr.TFRecordDataset(paths, storage_options=bucket.options)) == 10


def test_a_file_of_many_parts_appears_when_it_is_closed(bucket):
    options, payloads = bucket.options | {"default_block_size": 5 * 2**20}, [bytes([n]) * 2**20 for n in range(11)]
    bucket.fill("", {"a": b"old"})

    def write(last):
        with tfr.TFRecordWriter(f"{bucket.url}/a", storage_options=options) as writer:
            for payload in payloads:
                writer.write(payload)
            assert bucket.contents() == {"a": b"old"}
            writer.write(last)

    with pytest.raises(TypeError):
        write("not a record")
    assert bucket.contents() == {"a": b"old"}
    write(b"last")
    assert bucket.contents() == {"a": b"".join(map(frame, [*payloads, b"last"]))}
    assert bucket.system.list_multipart_uploads(bucket.url.removeprefix("s3://")) == []


def test_the_commands_write_to_a_bucket(bucket, tmp_path, capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--storage-options", json.dumps(bucket.options)])
        return status, "".join(capsys.readouterr())

    (tmp_path / "a.csv").write_text("n\n" + "".join(f"{number}\n" for number in range(9)))
    assert run("convert", "csv", tmp_path / "a.csv", f"{bucket.url}/in")[1].startswith(f"{bucket.url}/in/data-*: 9 ")
    status, told = run("reshard", f"{bucket.url}/in", f"{bucket.url}/in/data")
    assert status and "among the input" in told
    assert run("reshard", f"{bucket.url}/in", f"{bucket.url}/out/a", "--num-shards", 2, "--shuffle")[0] == 0
    bucket.system.rm_file(f"{bucket.url}/out/a.index.json")
    assert run("index", f"{bucket.url}/out")[0] == 0
    dataset = tfr.TFRecordDataset(f"{bucket.url}/out", storage_options=bucket.options)
    assert (len(dataset), sorted(int(sample["n"]) for sample in dataset)) == (9, list(range(9)))


def test_a_bucket_that_does_not_exist_is_named_and_not_made(bucket):
    with pytest.raises(OSError, match=f"{bucket.url}x/a"):
        tfr.write_shards(f"{bucket.url}x/a", NEW, storage_options=bucket.options)
    assert not bucket.system.exists(f"{bucket.url}x")


def test_a_file_system_with_folders_and_renames(tmp_path):
    prefix, options = "dir://new/folder/a", {"path": str(tmp_path), "target_protocol": "file"}
    for payloads, count in (OLD, 3), (NEW, 2):
        tfr.write_shards(prefix, payloads, num_shards=count, storage_options=options)
    assert list(tfr.read_records(tmp_path / "new" / "folder")) == NEW
    assert len(os.listdir(tmp_path / "new" / "folder")) == 3


def fault_at(step, fault, patch=setattr):
    """Call `fault` once the store has made so many changes: its reply is what gets lost. Returns their counter."""
    import s3fs

    call, changes = s3fs.S3FileSystem._call_s3, itertools.count()

    async def faulty(self, method, *arguments, **keywords):
        reply = await call(self, method, *arguments, **keywords)
        if not method.startswith(("get_", "head_", "list_")) and next(changes) == step:
            fault()
        return reply

    patch(s3fs.S3FileSystem, "_call_s3", faulty)
    patch(writing, "_MOVES_AT_ONCE", 1)  # so that each step is met
    return changes


def write_new(url, options):
    tfr.write_shards(f"{url}/a", NEW, num_shards=2, storage_options=options)


def kill_at_each_step(url, options, steps):
    import s3fs  # noqa: F401

    for step in range(steps):
        if not (child := os.fork()):
            fault_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            write_new(f"{url}/{step}", options)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def old_and_new(bucket, old_shards):
    """What a folder holds before and after, and how many changes lie between."""
    tfr.write_shards(f"{bucket.url}/whole/a", OLD, num_shards=old_shards, storage_options=bucket.options)
    old = bucket.contents("whole/")
    with pytest.MonkeyPatch.context() as patch:
        changes = fault_at(None, None, patch.setattr)
        write_new(f"{bucket.url}/whole", bucket.options)
    return old, bucket.contents("whole/"), next(changes)


@pytest.mark.slow
@pytest.mark.parametrize("old_shards", [3, 2], ids=["other names", "same names"])
def test_a_kill_at_any_step_leaves_one_whole_series_or_a_refusal_and_the_old_one(bucket, old_shards):
    old, new, steps = old_and_new(bucket, old_shards)
    for step in range(steps):
        bucket.fill(f"{step}/", old)
    code = f"from {__name__} import kill_at_each_step; kill_at_each_step{bucket.url, bucket.options, steps}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    outcomes = []
    for step in range(steps):
        found = bucket.contents(f"{step}/")
        in_view = {name: data for name, data in found.items() if name.startswith("a-")}
        assert in_view.items() <= old.items() or in_view.items() <= new.items()
        try:
            outcomes.append(["old", "new"][[OLD, NEW].index(bucket.read(f"{step}/a-*"))])
        except tfr.DataError as error:
            outcomes.append("refused")
            assert "was killed" in str(error) or not in_view
            restored = in_view | {name.split("/")[-1]: data for name, data in found.items() if "/old/" in name}
            assert old.items() <= restored.items()
    assert list(dict.fromkeys(outcomes)) == ["old", "refused", "new"]

    step = outcomes.index("new") - 1
    with pytest.warns(UserWarning, match=r"still take up space: .*\.partial"):
        write_new(f"{bucket.url}/{step}", bucket.options)
    assert bucket.read(f"{step}/a-*") == NEW


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Leftovers")
@pytest.mark.parametrize("old_shards", [3, 2], ids=["other names", "same names"])
def test_an_error_at_any_step_leaves_the_old_series_as_it_was(bucket, old_shards):
    def refuse():
        raise PermissionError(f"no, {bucket.options['secret']}")

    (old, new, steps), raised = old_and_new(bucket, old_shards), 0
    for step in range(steps):
        bucket.fill(f"{step}/", old)
        with pytest.MonkeyPatch.context() as patch:
            fault_at(step, refuse, patch.setattr)
            try:
                write_new(f"{bucket.url}/{step}", bucket.options)
                expected = new
            except PermissionError as error:
                assert "no, ***" in str(error)
                expected, raised = old, raised + 1
        assert bucket.contents(f"{step}/") == expected, step
    assert raised == steps - 1  # all but the tidying up
