"""Files of numbered records in every format, and ways to read the numbers back."""

import gzip
import re
import socket
import struct
import types
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import crcmod.predefined
import torch
from torch.utils.data import default_collate

import torch_tfrecord as tfr
from torch_tfrecord.native import core

FORMATS = ("tfrecord", "fixed", "csv", "text")
COMPRESS = {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress}
_crc32c = crcmod.predefined.mkPredefinedCrcFun("crc-32c")


def _masked_crc(data):
    crc = _crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload):
    """One TFRecord, framed without the package's help."""
    length = struct.pack("<Q", len(payload))
    return length + _masked_crc(length) + payload + _masked_crc(payload)


def example(number, padding=0):
    message = tfr.proto.Example()
    message.features.feature["id"].int64_list.value.append(number)
    message.features.feature["pad"].bytes_list.value.append(b"x" * padding)
    return message.SerializeToString(deterministic=True)


def encode(format, numbers):
    if format == "tfrecord":
        return b"".join(frame(example(number, number % 7)) for number in numbers)
    if format == "fixed":
        return b"HEAD" + b"".join(struct.pack("<q", number) for number in numbers)
    if format == "csv":
        return b"id,note\n" + b"".join(b'%d,"a\nb"\n' % number for number in numbers)
    return b"".join(b"%d\n" % number for number in numbers)


def write_numbered(folder, sizes, format="tfrecord", compression=None):
    """Shards of the given sizes, whose records are numbered from 0. Returns a glob for them."""
    first = 0
    for shard, size in enumerate(sizes):
        (folder / f"part-{shard:03}").write_bytes(COMPRESS[compression](encode(format, range(first, first + size))))
        first += size
    return str(folder / "part-*")


def _line_to_id(sample):
    sample["id"] = torch.tensor(int(sample.pop("line")))
    return sample


def open_numbered(files, format="tfrecord", **options):
    """A dataset whose samples have an "id"."""
    if format == "tfrecord":
        return tfr.TFRecordDataset(files, {"id": "int64"}, **options)
    if format == "fixed":
        return tfr.FixedLengthDataset(files, {"id": tfr.Raw("int64")}, header_bytes=4, **options)
    if format == "csv":
        return tfr.CSVDataset(files, {"id": "int64"}, **options)
    return tfr.TextLineDataset(files, transform=_line_to_id, **options)


def ids(items):
    """The numbers in some samples or batches, in order."""
    return [number for item in items for number in item["id"].reshape(-1).tolist()]


def steps(items):
    return [item["id"].reshape(-1).tolist() for item in items]


def batched(samples, size):
    return [default_collate(samples[start : start + size]) for start in range(0, len(samples), size)]


@contextmanager
def as_worker(worker, workers):
    """Makes iterators as a DataLoader's worker would, in this process. Property tests cannot afford real ones."""
    info = types.SimpleNamespace(id=worker, num_workers=workers)
    with mock.patch("torch.utils.data._utils.worker._worker_info", info):
        yield


def worker_iterator(dataset, worker, workers, state=None):
    with as_worker(worker, workers):
        iterator = iter(dataset)
    if state is not None:
        iterator.load_state_dict(state)
    return iterator


def pooled_bytes():
    """The C core's memory, which tracemalloc does not see: now, and at most since the last call."""
    return core.pooled_bytes() if tfr.backend() == "native" else (0, 0)


def native_threads():
    """The folders in /proc of the C core's threads. One that has been joined may be listed for a moment more."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            _, name, status = re.split(r" \(|\) ", (task / "stat").read_text())
            is_exiting = int(status.split()[6]) & 4
            found += [task] if name == "torch_tfrecord" and not is_exiting else []
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
