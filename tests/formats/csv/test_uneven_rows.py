"""Columns that are aligned with spaces, and rows that lack their last cells."""

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import read, save

NUMBERS = [[0.5, 18, 2.25], [10.25, 0, 7], [3, 12.5, 100], [4, 1, 0.75]]
ALIGNED = {
    "right": "".join(f"{a:7.2f}{b:7.2f}{c:8.2f}\n" for a, b, c in NUMBERS),
    "left": "".join(f"{a:<7}{b:<7}{c:<8}\r\n" for a, b, c in NUMBERS),
    "spaces and a tab": "".join(f"{a:<7}{b:<7}\t{c}\n" for a, b, c in NUMBERS),
    "a doubled tab": "0.5\t18\t2.25\n10.25\t0\t7\n3\t\t12.5\t100\n4\t1\t0.75\n",
}


@pytest.mark.parametrize("form", ALIGNED)
@pytest.mark.parametrize("features", [None, {"x": tfr.Fixed("float32", (3,))}], ids=["inferred", "declared"])
def test_aligned_columns_name_the_delimiter_that_reads_them(tmp_path, form, features):
    path = save(tmp_path, ALIGNED[form])
    with pytest.raises(tfr.DataError, match='delimiter="whitespace"'):
        read(path, features)
    for delimiter in "whitespace", r"\s+":
        found = read(path, features, delimiter=delimiter)
        assert (found["x"] if features else list(map(list, zip(*found.values(), strict=True)))) == NUMBERS


@pytest.mark.parametrize("options", [{}, {"delimiter": " "}, {"features": {"size": "int64"}}], ids=str)
def test_aligned_words_name_it_too(tmp_path, options):
    path = save(tmp_path, 'kind   size name\nA11    6    "one two"\nA12    48   three\n\nA14    120  ""\n')
    with pytest.raises(tfr.DataError, match='delimiter="whitespace"'):
        read(path, **options)
    expected = {"kind": ["A11", "A12", "A14"], "size": [6, 48, 120], "name": ["one two", "three", ""]}
    assert read(path, delimiter="whitespace") == expected


def test_lists_of_numbers_between_tabs_stay_text(tmp_path):
    assert read(save(tmp_path, "ids\tn\n1  2\t5\n3  4\t6\n")) == {"ids": ["1  2", "3  4"], "n": [5, 6]}
    assert read(save(tmp_path, "1  2\t5\n3  4\t6\n"), {"ids": "str", "n": "int64"})["ids"] == ["1  2", "3  4"]


def test_short_rows_name_the_option_even_if_their_cells_are_not_wanted(tmp_path):
    path = save(tmp_path, "a\tb\tgold\tl1\tl2\nx y\tz w\tyes\nq r\ts t\tno\tno\tno\nu v\tw x\tyes\n")
    features = dict.fromkeys(("a", "b", "gold"), "str")
    with pytest.raises(tfr.CorruptRecordError, match=r"line 2: expected 5 fields, found 3.*short_rows=True"):
        read(path, features)
    assert read(path, features, short_rows=True)["gold"] == ["yes", "no", "yes"]
    with pytest.raises(tfr.FeatureError, match=r'line 2, column 5 \("l2"\).*default='):
        read(path, {"l2": "str"}, short_rows=True)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("widths", [(2, 4, 4, 4), (4, 3, 3, 3), (2, 2, 2, 4), (2, 3, 4, 1, 5, 6)], ids=str)
def test_short_rows_with_no_header(tmp_path, widths, delimiter):
    rows = [[10 * row + field + 5 for field in range(width)] for row, width in enumerate(widths)]
    path = save(tmp_path, "".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    features = {"x": tfr.Fixed("int64", (max(widths),), default=-1)}
    with pytest.raises(tfr.DataError, match="short_rows=True"):
        read(path, features)
    assert read(path, features, short_rows=True)["x"] == [row + [-1] * (max(widths) - len(row)) for row in rows]


def test_names_make_room_for_long_rows_that_come_late(tmp_path):
    path = save(tmp_path, "5,6\n" * 200 + "7,8,9\n")
    with pytest.raises(tfr.CorruptRecordError, match=r"line 201: expected 2 fields, found 3.*names="):
        read(path, short_rows=True)
    assert repr(read(path, short_rows=True, names=["a", "b", "c"])["c"][-2:]) == "[nan, 9.0]"
