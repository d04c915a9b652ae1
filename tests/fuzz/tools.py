"""What the targets share: mutation, buffers with no slack, and the comparison."""

import numpy as np

from torch_tfrecord.native import reference
from torch_tfrecord.records import Records

_EDGES = b"\x00\x01\x02\x08\x0a\x0b\x0c\x0d\x12\x1a\x7f\x80\xff"


def mutate(rng, data, alphabet=_EDGES):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        at, size = rng.randint(0, len(data)), rng.choice((1, 1, 2, 4, 11))
        match rng.randrange(6):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + 1] = rng.choices(alphabet)
            case 2:
                data[at:at] = rng.choices(alphabet) * size
            case 3:
                del data[at : at + size]
            case 4:
                del data[at:]
            case _:
                source = rng.randint(0, len(data))
                data[at:at] = data[source : source + size]
    return bytes(data)


def exact(data):
    """Copy the data to an allocation of its exact size, so that AddressSanitizer sees a read one byte out."""
    return np.frombuffer(data, np.uint8).copy()


def slack(rng):
    """Bytes to put after the records. The short cuts load whole words, so they run only where there are some."""
    size = rng.choice((0, rng.randrange(150), 150))
    return rng.choice((rng.randbytes(size), bytes(rng.choices(b"01,.", k=size))))


def records(payloads, after=b""):
    data, table = Records.of(payloads)
    return Records(exact(data.tobytes() + after), table)


def agree(native, run):
    """Return what `run` gives, which must be the same with both back ends."""
    ours, expected = run(native), run(reference)
    assert ours == expected, f"the back ends differ\nnative:    {ours!r:.2000}\nreference: {expected!r:.2000}"
    return ours


def comparable(floats):
    """The bits, with one NaN for all: its sign and payload do not survive a Python float."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(floats), np.nan, floats).tobytes()


def refuses(call, *arguments):
    try:
        call(*arguments)
    except IndexError:
        return True
    return False
