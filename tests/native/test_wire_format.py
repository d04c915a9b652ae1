"""Where TensorFlow's parser and protobuf's disagree, every value is kept, as protobuf keeps it."""

import random

import numpy as np
import pytest

from tests import wire
from tests.wire import entry, feature, field, group, loose_floats, loose_ints, packed_floats, packed_ints
from torch_tfrecord import proto
from torch_tfrecord.native import codes
from torch_tfrecord.records import Records

UNKNOWN = wire.tag(9, wire.VARINT) + b"\x05"
KEY, ONE, TWO = field(1, b"a"), feature([1]), feature([2])
EXTREMES = [-(2**63), 2**63 - 1, 0, -1]


def with_a(*parts):
    return field(1, entry(b"a", *parts))


def ints(*runs):
    return with_a(field(3, *runs))


def floats(*runs):
    return with_a(field(2, *runs))


def raw_entry(*parts):
    return field(1, field(1, *parts))


LIKE_PROTOBUF = {
    "known bytes": (bytes.fromhex("0a16 0a14 0a0161 120f 1a0d 0a0b 01 ffffffffffffffffff01"), [1, -1]),
    "five bytes are not negative": (ints(field(1, bytes.fromhex("ffffffff0f"))), [4294967295]),
    "empty payload": (b"", []),
    "a sequence's context": (wire.example({"a": [1]}, {"a": [[2]]}), [1]),
    "packed extremes": (ints(packed_ints(*EXTREMES)), EXTREMES),
    "unpacked extremes": (ints(loose_ints(*EXTREMES)), EXTREMES),
    "every varint size": (ints(packed_ints(*(2**n for n in range(63)))), [2**n for n in range(63)]),
    "packed floats": (floats(packed_floats(1.5, -2)), [1.5, -2.0]),
    "unpacked floats": (floats(loose_floats(1.5, -2)), [1.5, -2.0]),
    "padded varints": (ints(field(1, *(wire.varint(5, n) for n in range(10)))), [5] * 10),
    "duplicate key": (field(1, entry(b"a", ONE), entry(b"a", TWO)), [2]),
    "concatenated": (with_a(ONE) + wire.example({"b": [2]}), [1]),
    "the loser's type": (with_a(feature([b"x"])) + with_a(TWO), [2]),
    "value before key": (raw_entry(field(2, ONE), KEY), [1]),
    "unknown in the Example": (UNKNOWN + with_a(ONE) + UNKNOWN, [1]),
    "unknown after the list": (with_a(ONE, UNKNOWN), [1]),
    "unknown after a run": (ints(packed_ints(1), UNKNOWN), [1]),
    "two packed runs": (ints(packed_ints(1), packed_ints(2, 3)), [1, 2, 3]),
    "packed then unpacked": (ints(packed_ints(1), loose_ints(2)), [1, 2]),
    "unpacked then packed": (ints(loose_ints(1), packed_ints(2)), [1, 2]),
    "mixed float runs": (floats(loose_floats(1), packed_floats(2), loose_floats(3)), [1.0, 2.0, 3.0]),
    "one kind twice": (with_a(ONE, TWO), [1, 2]),
    "two kinds": (with_a(feature([b"x"]), TWO), [2]),
    "a kind that returns": (with_a(ONE, feature([b"x"]), TWO), [2]),
    "no value": (raw_entry(KEY), []),
    "two values": (raw_entry(KEY, field(2, ONE), field(2, TWO)), [1, 2]),
    "unknown in Features": (field(1, UNKNOWN, entry(b"a", ONE)), [1]),
    "unknown before the list": (with_a(UNKNOWN, ONE), [1]),
    "unknown before a run": (ints(UNKNOWN, packed_ints(1)), [1]),
    "unknown among bytes": (with_a(field(1, field(1, b"x"), UNKNOWN, field(1, b""))), [b"x", b""]),
    "a group": (group(7, UNKNOWN, group(8)) + with_a(ONE), [1]),
    "last entry has no kind": (with_a(ONE) + with_a(), []),
}

# Protobuf drops the first entry silently, and refuses the others.
KEPT = {
    "unknown in an entry": raw_entry(KEY, UNKNOWN, field(2, ONE)),
    "another key is not UTF-8": with_a(ONE) + field(1, entry(b"\xff", TWO)),
    "garbage in another feature": with_a(ONE) + field(1, entry(b"b", b"\xff\xff")),
}

MALFORMED = {
    "cut": with_a(ONE)[:-1],
    "trailing zero": with_a(ONE) + b"\0",
    "eleven-byte varint": ints(field(1, wire.varint(1, 10))),
    "unpacked eleven-byte varint": ints(wire.tag(1, wire.VARINT), wire.varint(1, 10)),
    "unfinished varint": ints(field(1, b"\x01\x80")),
    "spare bytes after floats": floats(field(1, bytes(6))),
    "a length past its parent": with_a(b"\x1a\x7f") + wire.example({"b": [bytes(200)]}),
    "a length of 4 GiB": b"\x0a\xff\xff\xff\xff\x0f",
    "unclosed group": with_a(ONE) + wire.tag(7, wire.GROUP_START),
    "another group's end": with_a(ONE) + wire.tag(7, wire.GROUP_START) + wire.tag(8, wire.GROUP_END),
    "a million nested groups": with_a(ONE) + wire.tag(7, wire.GROUP_START) * 10**6,
}


def parse(core, payloads, kind=codes.INT64, name=b"a", in_lists=False):
    data, table = Records.of(payloads)
    ((values, *counts),) = core.Parser([(name, kind, in_lists)], False).parse(data, table)
    if kind == codes.BYTES:
        return core.slices(data, np.frombuffer(values, np.int64).reshape(-1, 2)), *counts
    return np.frombuffer(values, np.int64 if kind == codes.INT64 else np.float32).tolist(), *counts


def refusal(core, payloads, **wanted):
    with pytest.raises(ValueError) as caught:
        parse(core, payloads, **wanted)
    return caught.value.args


def kind_of(values):
    return {int: codes.INT64, float: codes.FLOAT, bytes: codes.BYTES}[type(values[0]) if values else int]


@pytest.mark.parametrize("case", LIKE_PROTOBUF)
def test_odd_but_valid_bytes_give_all_their_values(core, case):
    payload, expected = LIKE_PROTOBUF[case]
    assert parse(core, [payload] * 2, kind_of(expected)) == (expected * 2, len(expected), None)


@pytest.mark.parametrize("case", LIKE_PROTOBUF)
def test_those_values_are_protobufs(tf, case):
    payload, expected = LIKE_PROTOBUF[case]
    held = tf.train.Example.FromString(payload).features.feature["a"]
    assert [*held.int64_list.value, *held.float_list.value, *held.bytes_list.value] == expected


@pytest.mark.parametrize("case", KEPT)
def test_a_feature_survives_what_lies_beside_it(core, case):
    assert parse(core, [KEPT[case]])[0] == [1]


def test_an_entry_without_a_key_has_the_empty_name(core):
    assert parse(core, [raw_entry(field(2, ONE))], name=b"")[0] == [1]


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_bytes_are_refused_with_their_row(core, case):
    kind = codes.FLOAT if "floats" in case else codes.INT64
    assert refusal(core, [b"", MALFORMED[case]], kind=kind) == (codes.MALFORMED, 1, 0)


@pytest.mark.parametrize("bits", [7, 14, 28, 35, 56, 57, 63])
def test_runs_of_every_length_give_their_values(core, bits):
    rng = random.Random(bits)
    rows = [[rng.getrandbits(rng.randint(1, bits)) for _ in range(count)] for count in range(200)]
    assert parse(core, [ints(packed_ints(*row)) for row in rows])[0] == [value for row in rows for value in row]


def test_ten_bytes_are_a_varint_and_eleven_are_not_wherever_they_lie_in_a_long_run(core):
    for place in range(200):
        before, after = [1] * place, [1] * (200 - place)
        assert parse(core, [ints(packed_ints(*before, -1, *after))])[0] == [*before, -1, *after]
        assert refusal(core, [ints(field(1, bytes(before), wire.varint(1, 10), bytes(after)))])[0] == codes.MALFORMED


def test_groups_nest_a_hundred_deep(core):
    def nested(depth):
        return with_a(ONE) + wire.tag(7, wire.GROUP_START) * depth + wire.tag(7, wire.GROUP_END) * depth

    assert parse(core, [nested(100)])[0] == [1]
    assert refusal(core, [nested(101)])[0] == codes.MALFORMED


def test_another_message_is_not_an_empty_example(core):
    assert refusal(core, [UNKNOWN]) == (codes.FOREIGN, 0, 0)


def test_feature_lists_give_steps_and_widths(core):
    first = wire.example({}, {"a": [[9]]}) + wire.example({"a": [7]}, {"a": [[1, 2], None, int, [3]]})
    message = proto.SequenceExample.FromString(first)
    assert len(message.feature_lists.feature_list["a"].feature) == 4
    values, steps, widths = parse(core, [first, b"", wire.example({}, {"a": [[4]]})], in_lists=True)
    assert values == [1, 2, 3, 4]
    assert np.frombuffer(steps, np.int64).tolist() == [4, 0, 1]
    assert np.frombuffer(widths, np.int64).tolist() == [2, 0, 0, 1, 1]


def test_each_of_many_similar_names_gets_its_own_values(core):
    names = [f"{'x' * (i % 20)}{i}" for i in range(2000)]
    payload = wire.example({name: [i] for i, name in enumerate(names)})
    outputs = core.Parser([(name.encode(), codes.INT64, False) for name in names], True).parse(*Records.of([payload]))
    assert [int.from_bytes(values, "little") for values, _, _ in outputs] == list(range(2000))
