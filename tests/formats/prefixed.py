"""A user's own format: a magic word, then JSON objects that each follow their length."""

import json
import struct

import torch_tfrecord as tfr


def prefixed(payloads):
    return b"JSON" + b"".join(struct.pack("<i", len(payload)) + payload for payload in payloads)


class Prefixed(tfr.Format):
    header_bytes = 4

    def split(self, data, final):
        at = 0
        while at + 4 <= len(data):
            (length,) = struct.unpack_from("<i", data, at)
            if length < 0:
                raise ValueError("a negative length")
            if at + 4 + length > len(data):
                return
            yield at + 4, at + 4 + length, at + 4 + length
            at += 4 + length

    def decode(self, records):
        objects = [json.loads(record) for record in records]
        return {name: [item[name] for item in objects] for name in objects[0]}
