"""Bad rows are reported with their place, or skipped one by one."""

import gzip
import subprocess
import sys

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import columns, read, save

FEATURES = {"id": "int8", "note": "str"}
BAD_ROWS = {
    b"x,a": (tfr.FeatureError, r', column 1 \("id"\): expected int8, found "x"'),
    b"300,a": (tfr.FeatureError, r', column 1 \("id"\): the value 300 does not fit in int8'),
    b"1,": (tfr.FeatureError, r', column 2 \("note"\): expected str, found an empty cell'),
    b"1,\xe9": (tfr.FeatureError, r', column 2 \("note"\): .*encoding='),
    b"1": (tfr.CorruptRecordError, ": expected 2 fields, found 1"),
    b"1,a,b": (tfr.CorruptRecordError, ": expected 2 fields, found 3"),
    b'1,"a"b': (tfr.CorruptRecordError, ": a quoted field"),
    b'1,"a': (tfr.CorruptRecordError, ": a quoted field is never closed"),
    b"1," + b"a" * 300: (tfr.CorruptRecordError, ": the record is longer than max_record_bytes=200"),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("row", BAD_ROWS, ids=lambda row: repr(row[:8]))
def test_a_bad_row_is_reported_with_file_line_and_column(tmp_path, row, compress):
    above = b'id,note\r\n1,"two\r\nlines"\r\n\r\n2,b\r\n'
    path, (kind, message) = save(tmp_path, compress(above + row + b"\r\n3,c\r\n")), BAD_ROWS[row]
    samples = iter(tfr.CSVDataset(path, FEATURES, max_record_bytes=200))
    assert [next(samples)["id"], next(samples)["id"]] == [1, 2]
    with pytest.raises(kind, match=rf"data.csv, record 2 \(byte {len(above)}\): line 6{message}"):
        next(samples)


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize("place", [0, 5, 10])
@pytest.mark.parametrize("row", BAD_ROWS, ids=lambda row: repr(row[:8]))
def test_skipping_loses_only_the_bad_row(tmp_path, row, place, scan):
    rows = [b'%d,"a\nb"' % number for number in range(10)]
    path = save(tmp_path, b"\n".join([b"id,note", *rows[:place], row, *rows[place:]]))
    dataset = tfr.CSVDataset(path, FEATURES, on_error="skip", batch_size=4, max_record_bytes=200, scan=scan)
    with pytest.warns(UserWarning, match=f"Skipped: .*line {2 + 2 * place}"):
        assert columns(dataset)["id"] == list(range(10))
    assert dataset.skipped == 1


def test_inference_passes_over_bad_rows(tmp_path):
    path = save(tmp_path, 'a,b\n1\n1,2\n"x"y,1\n1,2,3\n3,4\n5,6\n7.5,8\n')
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(path, on_error="skip") == {"a": [1, 3, 5, 7.5], "b": [2, 4, 6, 8]}


def test_a_bad_first_row_can_be_skipped_once_it_is_known_to_be_no_header(tmp_path):
    path = save(tmp_path, '\n"1,a\n2,b\n3,c\n')
    with pytest.raises(tfr.CorruptRecordError, match=r"line 2: .*never closed"):
        read(path, FEATURES, on_error="skip")
    with pytest.warns(UserWarning, match="line 2"):
        assert read(path, FEATURES, header=False, on_error="skip")["id"] == [2, 3]


@pytest.mark.parametrize("features", [None, FEATURES])
@pytest.mark.parametrize("header", [None, False])
def test_a_file_of_nothing_but_damage_is_an_error(tmp_path, features, header):
    with pytest.raises(tfr.CorruptRecordError, match=r"line 1: .*never closed"):
        read(save(tmp_path, '"1,a\n'), features, header=header)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_gives_up_when_most_rows_are_bad(tmp_path):
    with pytest.raises(tfr.FeatureError, match="Most of the data is bad"):
        read(save(tmp_path, "id,note\n1,a\n" + "x,a\n" * 30), FEATURES, on_error="skip")


def test_a_cut_gzip_file_is_an_error(tmp_path):
    content = gzip.compress(b"a,b\n" + b"".join(b"%d,1\n" % number for number in range(500)))
    with pytest.raises(tfr.CorruptRecordError, match="cut short"):
        read(save(tmp_path, content[:-100]))


UNDER_A_CAP = """
import resource, sys
import torch_tfrecord as tfr
tfr.CSVDataset  # torch reserves address space that it never touches, so the cap is on data
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for path in sys.argv[1:]:
    try:
        next(sample for sample in tfr.CSVDataset(path, {"b": "str"}, scan=False) if sample["b"] != "x")
    except tfr.CorruptRecordError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap works on Linux")
def test_an_endless_row_is_refused_under_a_memory_cap(tmp_path):
    starts = {"header": b'"a,b\n', "second": b'a,b\n1,"x\n', "late": b"a,b\n" + b"1,x\n" * 500 + b'1,"x\n'}
    filler = gzip.compress(b"1,x\n" * 2**22)
    paths = [save(tmp_path, gzip.compress(start) + filler * 256, name) for name, start in starts.items()]  # 4 GiB
    paths.append(save(tmp_path, b"1," * 2**19 + b"\n", "wide"))
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True)
    messages = result.stdout.splitlines()
    assert len(messages) == 4, result.stderr
    for message, line in zip(messages, [1, 2, 502, 1], strict=True):
        assert f"line {line}: " in message and "max_record_bytes=" in message and "never closed" in message
