import random

import crcmod.predefined
import numpy as np
import pytest

from tests.support import frame
from torch_tfrecord.native import codes
from torch_tfrecord.records import new_table

# The last four are from RFC 3720, section B.4.
VECTORS = {
    b"": 0,
    b"123456789": 0xE3069283,
    bytes(32): 0x8A9136AA,
    b"\xff" * 32: 0x62A8AB43,
    bytes(range(32)): 0x46DD794E,
    bytes(range(31, -1, -1)): 0x113FDB5C,
}


def split(core, data, room=9, limit=2**30, check=True):
    table = new_table(room)
    count, used, status = core.split_tfrecords(data, table, limit, check)
    return [data[start : start + length] for start, length, *_ in table[:count]], used, status


def test_crc_vectors(core):
    assert {data: core.crc32c(data) for data in VECTORS} == VECTORS


def test_masked_crc_vectors():
    assert (codes.mask(0xE3069283), codes.mask(0)) == (0xC78AB0E5, 0xA282EAD8)


@pytest.mark.parametrize("version", ["crc32c", "crc32c_portable"])
def test_both_c_versions_match_crcmod_at_every_size_and_alignment(version):
    crc = getattr(pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built"), version)
    oracle, data = crcmod.predefined.mkPredefinedCrcFun("crc-32c"), random.Random(0).randbytes(200_000)
    assert {vector: crc(vector) for vector in VECTORS} == VECTORS
    for size in [*range(1600), len(data)]:
        part = memoryview(data)[size % 9 :][:size]
        assert crc(part) == oracle(bytes(part))


def test_known_frames_split(core):
    data = bytes.fromhex("0000000000000000 29039807 d8ea82a2  0300000000000000 b099490e 616263 6e57f121")
    assert split(core, data) == ([b"", b"abc"], 35, codes.FINE)
    assert split(core, data, room=1) == ([b""], 16, codes.FINE)


def test_every_flipped_bit_stops_the_split_before_its_record(core):
    for bit in range(8 * 19):
        damaged = (int.from_bytes(frame(b"abc"), "little") ^ 1 << bit).to_bytes(19, "little")
        status = codes.BAD_HEADER if bit < 8 * 12 else codes.BAD_PAYLOAD
        assert split(core, frame(b"x") + damaged) == ([b"x"], 17, status)


def test_an_incomplete_record_is_left_unused(core):
    for size in range(19):
        assert split(core, frame(b"x") + frame(b"abc")[:size]) == ([b"x"], 17, codes.FINE)


def test_a_record_over_the_limit_is_refused_by_its_header_alone(core):
    assert split(core, frame(b"abc"), limit=3)[2] == codes.FINE
    assert split(core, frame(b"abc")[:12], limit=2) == ([], 0, codes.TOO_LARGE)


def test_the_next_header_is_found_after_junk(core):
    junk = bytes(40) + random.Random(0).randbytes(99)
    assert core.find_header(np.frombuffer(junk + frame(b"")[:12], np.uint8)) == len(junk)
    assert core.find_header(junk + frame(b"")[:11]) == -1
