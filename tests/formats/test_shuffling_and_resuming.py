"""Files of several read buffers, in each format but TFRecord, get all that the engine offers."""

import json
import struct
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.formats.csv.reading import read, save
from tests.formats.prefixed import Prefixed, prefixed
from tests.support import COMPRESS, ids, open_numbered, worker_iterator

COUNT = 3000
FORMATS = ("csv", "text", "fixed", "custom")
BUFFER = 2**18


def note(number):
    """Most of its bytes are lines that would pass for rows, if a reader came in at one."""
    return '7,"x"\r\n8,y\n' * (number % 40) + "."


def content(format):
    numbers = range(COUNT)
    if format == "csv":
        return "id,note\r\n" + "".join('{},"{}"\r\n'.format(n, note(n).replace('"', '""')) for n in numbers)
    if format == "text":
        return "".join(f"{n}{' ' * (n % 500)}\r\n" for n in numbers)
    if format == "fixed":
        return b"HEAD" + b"".join(struct.pack("<q250x", n) for n in numbers)
    return prefixed(json.dumps({"id": n, "note": note(n)}).encode() for n in numbers)


def big_file(folder, format, compression=None):
    data = content(format)
    assert len(data) > 2 * BUFFER
    return save(folder, COMPRESS[compression](data.encode() if isinstance(data, str) else data))


def dataset(path, format, **options):
    if format == "csv":
        return tfr.CSVDataset(path, {"id": "int64", "note": "str"}, **options)
    if format == "custom":
        return tfr.RecordDataset(path, Prefixed(), **options)
    return open_numbered(path, format, **options, **({"record_bytes": 258} if format == "fixed" else {}))


@pytest.mark.parametrize(("compression", "scan"), [(None, True), (None, False), ("gzip", True), ("gzip", False)])
@pytest.mark.parametrize("format", FORMATS)
def test_one_file_splits_across_ranks_and_workers(tmp_path, format, compression, scan):
    path, batches = big_file(tmp_path, format, compression), []
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "remainder": "keep", "min_after_dequeue": 50, "batch_size": 200}
        part = dataset(path, format, scan=scan, **options)
        own = [batch for worker in range(2) for batch in worker_iterator(part, worker, 2)]
        assert len(ids(own)) == COUNT // 2
        batches += own
    assert sorted(ids(batches)) == list(range(COUNT))
    if "note" in batches[0]:
        assert [text for batch in batches for text in batch["note"]] == [note(number) for number in ids(batches)]


@pytest.mark.parametrize("format", FORMATS)
def test_real_workers_give_each_record_once_with_its_key(tmp_path, format):
    path = big_file(tmp_path, format)
    batches = list(DataLoader(dataset(path, format, with_keys=True, min_after_dequeue=50), 500, num_workers=2))
    assert sorted(ids(batches)) == list(range(COUNT))
    assert [key for batch in batches for key in batch["_key"]] == [f"{path}:{number}" for number in ids(batches)]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("format", FORMATS)
def test_resume_gives_the_remaining_batches(tmp_path, format, compression):
    path, options = big_file(tmp_path, format, compression), {"min_after_dequeue": 100, "batch_size": 100}
    first = iter(dataset(path, format, **options))
    seen = ids(islice(first, 17))
    resumed = worker_iterator(dataset(path, format, threads=2, **options), 0, 1, first.state_dict())
    rest = ids(first)
    assert ids(resumed) == rest
    assert sorted(seen + rest) == list(range(COUNT))


@pytest.mark.parametrize("format", FORMATS)
def test_indexed_and_subset_find_any_record(tmp_path, format):
    whole = dataset(big_file(tmp_path, format), format)
    view, places = whole.indexed(), [2999, 0, 1501, 1, 1500, 777]
    assert len(view) == COUNT
    assert ids(view[place] for place in places) == places
    assert ids(whole.subset(0.99, 1)) == list(range(2970, COUNT))


@pytest.mark.parametrize("scan", [True, False])
def test_a_read_may_end_at_any_byte_of_a_quoted_row(tmp_path, scan):
    row = '2, "a""\r\n""" ,"b"\r\n'
    for inside in range(len(row) + 1):
        top = "n,p,q\r\n1,x,".ljust(BUFFER - inside - 2, "y") + "\r\n"
        found = read(save(tmp_path, f"{top}{row}3,c,d"), {"n": "int64", "p": "str"}, scan=scan)
        assert found == {"n": [1, 2, 3], "p": ["x", 'a"\r\n"', "c"]}
