"""Protobuf's wire format by hand, for Examples that no library would write."""

import struct

VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)


def varint(value, padding=0):
    value %= 2**64
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] + [0] * padding
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def tag(number, wire_type):
    return varint(number << 3 | wire_type)


def field(number, *parts):
    body = b"".join(parts)
    return tag(number, DELIMITED) + varint(len(body)) + body


def group(number, *parts):
    return tag(number, GROUP_START) + b"".join(parts) + tag(number, GROUP_END)


def packed_ints(*values):
    return field(1, *map(varint, values))


def loose_ints(*values):
    return b"".join(tag(1, VARINT) + varint(value) for value in values)


def packed_floats(*values):
    return field(1, struct.pack(f"<{len(values)}f", *values))


def loose_floats(*values):
    return b"".join(tag(1, FIXED32) + struct.pack("<f", value) for value in values)


def feature(values):
    """A Feature of ints, floats or bytes. None leaves the kind unset, and a type gives an empty list."""
    if values is None:
        return b""
    if isinstance(values, type):
        return field((bytes, float, int).index(values) + 1)
    if isinstance(values[0], bytes):
        return field(1, *(field(1, value) for value in values))
    return field(2, packed_floats(*values)) if isinstance(values[0], float) else field(3, packed_ints(*values))


def entry(key, *value):
    return field(1, field(1, key), field(2, *value))


def example(context, lists=None):
    """From {name: values}. With {name: [values of each step]}, a SequenceExample."""
    payload = field(1, *(entry(name.encode(), feature(values)) for name, values in context.items()))
    for name, steps in (lists or {}).items():
        payload += field(2, entry(name.encode(), *(field(1, feature(step)) for step in steps)))
    return payload
