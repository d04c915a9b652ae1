"""Many records with one order of keys, which the C core predicts, and with lists that it decodes as one run."""

import random

import numpy as np
import pytest

from tests import wire
from tests.fuzz.tools import agree, records
from torch_tfrecord.native import codes

ROWS = 80
AFTER = bytes(64)  # the fast paths leave records with less than this after them to the general parser


def parse(core, payloads, names, strict=False):
    """Return each name's list of integers in each record."""
    wanted = [(name.encode(), codes.INT64, False) for name in names]
    lists = {}
    outputs = core.Parser(wanted, strict).parse(*records(payloads, AFTER))
    for name, (values, counts, _) in zip(names, outputs, strict=True):
        counts = [counts] * len(payloads) if isinstance(counts, int) else np.frombuffer(counts, np.int64)
        lists[name] = [part.tolist() for part in np.split(np.frombuffer(values, np.int64), np.cumsum(counts)[:-1])]
    return lists


def example(sample):
    return wire.example({name: values or int for name, values in sample.items()})


@pytest.mark.parametrize("bits", [7, 28, 63])
@pytest.mark.parametrize("lengths", [(1,), (0, 1, 2, 3), (0, 1, 16, 17, 40, 600)], ids=["one", "few", "any"])
@pytest.mark.parametrize("wanted", ["abc", "b"])
def test_lists_of_any_length_and_size_are_read(core, wanted, lengths, bits):
    rng = random.Random(0)
    samples = [
        {name: [rng.getrandbits(rng.randint(1, bits)) for _ in range(rng.choice(lengths))] for name in "abc"}
        for _ in range(ROWS)
    ]
    expected = {name: [sample[name] for sample in samples] for name in wanted}
    assert parse(core, [example(sample) for sample in samples], wanted) == expected


@pytest.mark.parametrize("row", [0, 1, 20, ROWS - 1])
@pytest.mark.parametrize(
    ("odd", "a", "b"),
    [
        (example({"b": [4], "a": [3]}), [3], [4]),
        (example({"b": [4]}), [], [4]),
        (example({"a": [3], "other": [5], "b": [4]}), [3], [4]),
        (example({"a": [-3], "b": [4, 5]}), [-3], [4, 5]),
        (example({"a": [3], "b": [4]}) + example({"a": [5]}), [5], [4]),
        (b"", [], []),
    ],
    ids=["swapped", "missing", "extra", "longer", "overridden", "empty"],
)
def test_one_record_may_differ_from_the_others(core, row, odd, a, b):
    payloads, expected = [example({"a": [1], "b": [2]})] * ROWS, {"a": [[1]] * ROWS, "b": [[2]] * ROWS}
    payloads[row], expected["a"][row], expected["b"][row] = odd, a, b
    assert parse(core, payloads, "ab") == expected


def test_the_earliest_record_with_a_fault_is_named(core):
    payloads = [example({"a": [1], "b": [2]})] * ROWS
    payloads[20], payloads[21] = example({"a": [1], "b": [2.0]}), payloads[21][:-1]
    with pytest.raises(ValueError) as caught:
        parse(core, payloads, "ab")
    assert caught.value.args == (codes.WRONG_KIND, 20, 1)


@pytest.mark.parametrize("size", [0, 1, 4, 6, 7, 14, 15, 22, 23, 70, 71])
@pytest.mark.parametrize("values", [[300], [1, 300], []], ids=["number", "list", "empty"])
def test_every_byte_of_a_predicted_entry_is_checked(size, values):
    native = pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")
    name = "k" * size
    usual = example({name: values, "last": [1]})

    def outcome(core, payloads, names):
        try:
            return parse(core, payloads, names)
        except ValueError as error:
            return error.args

    for at in range(len(usual)):
        for change in (1, 128):
            payloads = [usual] * 15 + [usual[:at] + bytes([usual[at] ^ change]) + usual[at + 1 :]]
            for names in ([name, "last"], ["last"]):
                agree(native, lambda core, payloads=payloads, names=names: outcome(core, payloads, names))
