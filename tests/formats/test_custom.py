import json
import struct
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.formats.csv.reading import columns, save
from tests.formats.prefixed import Prefixed, prefixed


def payloads(count):
    return [json.dumps({"id": number}).encode() for number in range(count)]


def test_every_kind_of_column_batches_the_same_by_both_ways_in(tmp_path):
    class Kinds(Prefixed):
        def decode(self, records):
            ids = super().decode(records)["id"]
            return {
                "int": ids,
                "float": [n / 2 for n in ids],
                "bool": [n > 0 for n in ids],
                "text": np.array([str(n) for n in ids]),
                "bytes": [b"%d\0" % n for n in ids],
                "big-endian": np.frombuffer(struct.pack(f">{len(ids)}h", *ids), ">i2"),
                "tensor": torch.tensor(ids).unsqueeze(1),
                "scalars": [np.float64(n) for n in ids],
                "arrays": [np.full(2, n, np.uint8) for n in ids],
                "ragged": [np.zeros(n) for n in ids],
            }

    path = save(tmp_path, prefixed(payloads(2)))
    by_loader = DataLoader(tfr.RecordDataset(path, Kinds()), batch_size=2)
    for (batch,) in tfr.RecordDataset(path, Kinds(), batch_size=2), by_loader:
        assert [tuple(item.shape) for item in batch.pop("ragged")] == [(0,), (1,)]
        assert (batch.pop("text"), batch.pop("bytes")) == (["0", "1"], [b"0\0", b"1\0"])
        assert {name: (values.dtype, values.tolist()) for name, values in batch.items()} == {
            "int": (torch.int64, [0, 1]),
            "float": (torch.float32, [0, 0.5]),
            "bool": (torch.bool, [False, True]),
            "big-endian": (torch.int16, [0, 1]),
            "tensor": (torch.int64, [[0], [1]]),
            "scalars": (torch.float64, [0, 1]),
            "arrays": (torch.uint8, [[0, 0], [1, 1]]),
        }


def test_a_format_travels_to_spawned_workers(tmp_path):
    dataset = tfr.RecordDataset(save(tmp_path, prefixed(payloads(50))), Prefixed(), min_after_dequeue=10)
    loader = DataLoader(dataset, batch_size=8, num_workers=1, multiprocessing_context="spawn")
    assert sorted(columns(loader)["id"]) == list(range(50))


@pytest.mark.parametrize(
    ("content", "message", "kept"),
    [
        (prefixed([*payloads(2), b"{", b'{"id": 2}']), "Expecting property name", [0, 1, 2]),
        (prefixed([*payloads(2), b" " * 99, b'{"id": 2}']), "max_record_bytes=50", [0, 1, 2]),
        (prefixed(payloads(3))[:-1], "truncated", [0, 1]),
        (prefixed(payloads(2)) + b"\xff" * 20, "a negative length", [0, 1]),
    ],
    ids=["decode", "large", "cut", "split"],
)
def test_bad_data_is_located_or_skipped(tmp_path, content, message, kept):
    path = save(tmp_path, content)
    with pytest.raises(tfr.CorruptRecordError, match=rf"data.csv, record 2 \(byte 30\): .*{message}"):
        list(tfr.RecordDataset(path, Prefixed(), max_record_bytes=50))
    dataset = tfr.RecordDataset(path, Prefixed(), max_record_bytes=50, on_error="skip", batch_size=9)
    with pytest.warns(UserWarning, match=message):
        assert columns(dataset)["id"] == kept
    assert dataset.skipped == 1


def test_a_record_that_never_ends_is_refused(tmp_path):
    path = save(tmp_path, prefixed([]) + struct.pack("<i", 2**30) + bytes(2**20))
    with pytest.raises(tfr.CorruptRecordError, match="max_record_bytes=50"):
        list(tfr.RecordDataset(path, Prefixed(), max_record_bytes=50))


@pytest.mark.parametrize(
    ("method", "body", "kind", "message"),
    [
        ("split", lambda self, data, final: [(0, 0, 0)], IndexError, "split yielded"),
        ("split", lambda self, data, final: [(0, 10**6, 10**6)], IndexError, "split yielded"),
        ("split", lambda self, data, final: [(0, 1)], TypeError, "split yielded"),
        ("decode", lambda self, records: {"id": [0]}, ValueError, '1 values of "id" for 3 records'),
        ("decode", lambda self, records: [{"id": 0} for _ in records], TypeError, "decode must return a dict"),
        ("decode", lambda self, records: {"t": [1700000000.25] * len(records)}, ValueError, "NumPy array"),
        ("decode", lambda self, records: {}["oops"], KeyError, "oops"),
    ],
)
def test_a_fault_in_the_format_is_never_skipped_as_damage(tmp_path, method, body, kind, message):
    faulty = type("Faulty", (Prefixed,), {method: body})()
    with pytest.raises(kind, match=message):
        list(tfr.RecordDataset(save(tmp_path, prefixed(payloads(3))), faulty, on_error="skip", batch_size=3))


def test_a_class_is_not_a_format(tmp_path):
    with pytest.raises(TypeError, match="instance"):
        tfr.RecordDataset(save(tmp_path, b""), Prefixed)


def test_with_threads_decode_never_runs_in_the_callers(tmp_path):
    """Under the caller's autocast, some batches would come out otherwise than the rest."""
    used = set()

    class Noting(Prefixed):
        def decode(self, records):
            used.add(threading.current_thread())
            return super().decode(records)

    dataset = tfr.RecordDataset(save(tmp_path, prefixed(payloads(30_000))), Noting(), threads=1, batch_size=100)
    assert len(list(dataset)) == 300
    assert threading.current_thread() not in used


@pytest.mark.parametrize("threads", [0, 2])
def test_a_stop_iteration_from_decode_does_not_pass_for_the_end(tmp_path, threads):
    class Stopping(tfr.Format):
        def split(self, data, final):
            return [(at, at + 1, at + 1) for at in range(len(data))]

        def decode(self, records):
            raise StopIteration

    (tmp_path / "bytes").write_bytes(bytes(9))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tfr.RecordDataset(tmp_path / "bytes", Stopping(), threads=threads))
