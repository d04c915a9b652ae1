"""Running the parser over Examples, and looking closely at those that it refuses."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from google.protobuf.message import DecodeError

from torch_tfrecord.decoders.request import Request
from torch_tfrecord.features.values import Key, Output, Parsed
from torch_tfrecord.native import codes, core
from torch_tfrecord.native.reference import example
from torch_tfrecord.records import Records


class NotExample(Exception):
    pass


def make_parser(kinds: Mapping[Key, int], strict: bool) -> core.Parser:
    wanted = [(name.encode(errors="surrogateescape"), kind, in_lists) for (name, in_lists), kind in kinds.items()]
    return core.Parser(wanted, strict)


def parse(parser: core.Parser, records: Records) -> list[Output]:
    """As `Parser.parse`. Almost any message parses as an empty Example, so records that gave nothing are checked."""
    outputs = parser.parse(records.data, records.table)
    if any(isinstance(counts, int) and counts for _, counts, _ in outputs):
        return outputs
    empty = np.arange(records.size)
    for _, counts, _ in outputs:
        if len(empty) and not isinstance(counts, int):
            empty = empty[np.frombuffer(counts, np.int64)[empty] == 0]
    if (foreign := core.first_foreign(records.data, records.table[empty])) >= 0:
        raise ValueError(codes.FOREIGN, int(empty[foreign]), 0)
    return outputs


def as_parsed(
    records: Records, outputs: list[Output], places: Mapping[Key, tuple[int, int]], request: Request
) -> Parsed:
    return Parsed(
        records.data, records.size, outputs, places, lambda: request.keys(records), request.spend, request.batch_size
    )


def describe(payload: bytes) -> dict[Key, list[tuple[int, int]]]:
    """The kind and count of each step of each feature in one record. A context feature has one step."""
    if core.first_foreign(*Records.of([payload])) == 0:
        raise NotExample
    try:
        return {
            (name.decode(errors="surrogateescape"), in_lists): [
                (kind, len(values)) for kind, values in example.steps(parts, in_lists)
            ]
            for (name, in_lists), parts in example.entries(payload).items()
        }
    except (DecodeError, example.NotAnExample):
        raise NotExample from None


def not_example(payload: bytes) -> str:
    # An Event starts with its wall time: field 1, a double.
    guess = " It looks like a TensorBoard event." if payload[:1] == b"\x09" else ""
    return f"the payload is not an Example or SequenceExample.{guess} Pass parse=False to get its bytes."
