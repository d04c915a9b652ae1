"""The constants that Python and both back ends share. The headers in src/ declare the same numbers."""

from typing import Any, NamedTuple

# The status of a call that splits or parses records: why it stopped.
FINE = 0
BAD_HEADER = 1  # the length's CRC fails
BAD_PAYLOAD = 2  # the payload's CRC fails
TOO_LARGE = 3  # a record is longer than the limit
BAD_QUOTE = 4  # a quoted field is never closed, or has text after it
MALFORMED = 5  # not protobuf
FOREIGN = 6  # protobuf, with none of an Example's fields
WRONG_KIND = 7  # a feature is stored in another kind of list than the one that is wanted
UNKNOWN_KEY = 8  # a strict parser met a feature that is not wanted
FIELD_COUNT = 9  # a CSV row has too many or too few fields
JOINED = 10  # a quoted field runs over lines that could each be a row
BARE_ROW = 11  # a CSV row has nothing but delimiters

# How the native reader finds a file's records.
TFRECORDS, FIXED, LINES, CSV_ROWS = range(4)
NATIVE_COMPRESSIONS = ("none", "gzip", "zlib")  # that it reads, by their numbers

# What a pipeline's caller is to do next.
WORKING = 0  # nothing but ask again
READY = 1  # take a chunk
ENDED = 2
NEEDS_RUNS = 3  # add more, or end the pass
AT_LIMIT = 4  # as many records have arrived as `stop_at` allowed
NEEDS_RECORDS = 5  # read the first run with a cursor, and put its records
SHARD_ENDED = 6  # the first run's shard is uncounted, and has no more records

# What a plan makes of a stored value.
NUMBERS, RAW_ARRAYS, HASHED_WORDS, LISTED_WORDS, BYTE_STRINGS, STRINGS = range(6)
# How it lays a feature out. All but the first are for lists, and add an array of lengths or offsets.
SAME_COUNT, PADDED, WITH_OFFSETS, WITH_LENGTHS = range(4)

# The kinds of list in a Feature, by their field numbers.
UNSET, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = ("unset", "bytes", "float32", "int64")

# How to read a CSV field. AS_BOOL gives int64. AS_PROBE gives float64, and says what the text looked like.
AS_NOTHING, AS_INT64, AS_FLOAT32, AS_FLOAT64, AS_TEXT, AS_BOOL, AS_PROBE = range(7)

# What a CSV cell held.
CELL_FINE = 0
CELL_MISSING = 1
CELL_BAD = 2
CELL_ESCAPED = 3  # AS_TEXT: it is quoted, and has doubled quotes or escapes
CELL_WHOLE = 4  # AS_PROBE: an int64
CELL_HUGE = 5  # AS_PROBE: digits that do not fit in an int64
CELL_BOOL = 6  # AS_PROBE: true or false
CELL_ESCAPED_BARE = 7  # AS_TEXT: it has escapes, and is not quoted
CELL_PADDED = 8  # AS_PROBE, or any number if `strict`: an int64 with leading zeros

NO_MARK = -1


class Syntax(NamedTuple):
    """How CSV is split into rows and cells. Each mark is a byte or `NO_MARK`."""

    delimiter: int = ord(",")  # with `NO_MARK`, any run of spaces and tabs
    quote: int = ord('"')
    escape: int = NO_MARK
    short_rows: bool = False  # whether a row may lack its last cells
    keep_bare: bool = False  # whether a row of nothing but delimiters is a record
    width: int = 0  # the fields of a row, if splitting is to stop at one that may be `JOINED`
    strict: bool = False  # whether to report a `BARE_ROW` that is not kept, and `CELL_PADDED`


class Cutting(NamedTuple):
    """How a pipeline cuts the records that leave its buffer into batches.

    The first has `least_rows`. Later ones have more, in multiples of that, until they take a few MB.
    """

    least_rows: int
    most_rows: int
    swell: int = 1  # a batch takes about so many times its records' bytes,
    row_bytes: int = 0  # but at least so many bytes for each record
    is_exact: bool = False  # these are the user's batches, of one size, and many go into a chunk


class Turns(NamedTuple):
    """How the lanes of a pipeline take turns. In each step, each lane gives `part` records."""

    kept: Any  # a row of int64 for each lane: the start and stop of those records of a part that it keeps
    part: int
    steps: int  # after so many, the input ends
    # With a `period`, the kept records are numbered from `first`. Only those stay whose number is not negative, and
    # lies from `own_start` up to `own_stop` modulo the period.
    first: int = 0
    own_start: int = 0
    own_stop: int = 0
    period: int = 0


class Status(NamedTuple):
    """What `Pipeline.status` gives."""

    need: int  # what its input needs, or `WORKING`
    runs_left: int
    arrived: int  # records that have come to the shuffle buffer
    resting: int  # in its slots
    resting_bytes: int
    checked: int  # the checksum that `begin` asked for, or -1


def mask(crc: int) -> int:
    """Return a CRC in the masked form in which a TFRecord frame stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
