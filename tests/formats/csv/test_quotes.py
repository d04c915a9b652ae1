"""Quotes never join or drop rows silently, and quoted line ends still read."""

import contextlib
import csv
import gzip
import io
import random
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import torch_tfrecord as tfr
from tests.formats.csv.reading import columns, read, save
from torch_tfrecord.formats.csv.dialect import Dialect

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FEATURES = {"id": "int64", "text": "str", "label": "int64"}
MERGES = ["plain words", '"It began here', "and went on", 'and ended here."', "last words"]


def table(texts, delimiter="\t", line_end="\n"):
    rows = [list(FEATURES), *([str(number), text, str(number % 2)] for number, text in enumerate(texts))]
    return "".join(delimiter.join(row) + line_end for row in rows)


@pytest.mark.parametrize("features", [None, FEATURES], ids=["inferred", "declared"])
@pytest.mark.parametrize("above", [0, 3000])
@pytest.mark.parametrize(("delimiter", "line_end"), [("\t", "\n"), (",", "\r\n"), (", ", "\n"), ("|", "\r")])
def test_quotes_that_would_join_rows_are_an_error(tmp_path, features, above, delimiter, line_end):
    texts = ["some words that fill the head"] * above + MERGES
    path = save(tmp_path, table(texts, delimiter, line_end))
    with pytest.raises(tfr.CorruptRecordError, match=rf"line {above + 3}: .* 3 lines .*quote=None.*quote='\"'"):
        tfr.CSVDataset(path, features)
    with pytest.raises(tfr.CorruptRecordError, match=rf"line {above + 3}: .* 3 lines"):
        read(path, features, scan=False)
    assert read(path, features, quote=None)["text"] == texts
    assert len(tfr.CSVDataset(path, features, quote='"')) == above + 3


@pytest.mark.parametrize("options", [{}, {"scan": False}, {"min_after_dequeue": 50}, {"threads": 2}], ids=str)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_skipping_loses_only_the_line_with_the_stray_quote(tmp_path, options, compress):
    path = save(tmp_path, compress(table(["words"] * 300 + MERGES + ["words"] * 300).encode()))
    dataset = tfr.CSVDataset(path, FEATURES, on_error="skip", batch_size=64, **options)
    with pytest.warns(UserWarning, match="Skipped: .*line 303: .*quote=None"):
        assert sorted(columns(dataset)["id"]) == [number for number in range(605) if number != 301]
    assert dataset.skipped == 1


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        pytest.param('1\t"opens\tx\n2\ty\tz\n3\ty\tcloses"\n', {}, id="in another column"),
        pytest.param('1\t"\tx\n2\t"\tx\n', {}, id="ditto marks"),
        pytest.param('1\t"opens\tx\n\n2\tcut\n3\ty\tz\n4\tcloses"\tx\n', {}, id="over a bad row"),
        pytest.param('1\t"opens\tx\t\n2\tcloses"\tx\t\n', {}, id="trailing delimiters"),
        pytest.param('1\t"opens\n2\tcloses"\n', {"short_rows": True}, id="short rows"),
        pytest.param('1  "opens x\n 2 closes"   x\n', {"delimiter": "whitespace"}, id="whitespace"),
        pytest.param('ham\t"See you\tAnn\nspam\tWin a 42"\tBob\n', {}, id="text alone"),
    ],
)
def test_other_ways_to_join_rows(tmp_path, lines, options):
    path = save(tmp_path, "a\tb\tc\n" + "0\tx\ty\n" * 200 + lines)
    with pytest.raises(tfr.CorruptRecordError, match=r"line 202: .*could each be a row.*quote=None"):
        read(path, {"a": "str"}, **options)


def runs_of_lines(path):
    """How many lines Python's csv module takes for each row. After a broken quote it starts at the next line."""
    lines = Path(path).read_text().splitlines(keepends=True)[1:]
    while lines:
        reader, count = csv.reader(lines, strict=True), 1
        with contextlib.suppress(csv.Error):
            next(reader)
            count = reader.line_num
        yield count
        del lines[:count]


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("seed", range(10))
def test_every_line_of_sentence_pairs_is_read_or_counted_as_skipped(tmp_path, delimiter, seed):
    rng, forms = random.Random(seed), ("{}", '"{}', '{}"', '"{}"', '"{}" he said', 'a "{}" b')
    pairs = [[form.format("some words") for form in rng.choices(forms, (60, 1, 2, 1, 1, 1), k=2)] for _ in range(400)]
    lines = [["id", "first", "second"], *([str(number), *pair] for number, pair in enumerate(pairs))]
    path = save(tmp_path, "".join(delimiter.join(line) + "\n" for line in lines))
    features = {"id": "int64", "second": "str"}
    dataset = tfr.CSVDataset(path, features, on_error="skip", batch_size=500)
    with pytest.warns(UserWarning, match=r"^Skipped: .*quote=None|skipped \d+ records"):
        found = columns(dataset)
    assert len(found["id"]) + dataset.skipped == (400 if delimiter == "\t" else len(list(runs_of_lines(path))))
    assert [text.strip('"') for text in found["second"]] == [pairs[number][1].strip('"') for number in found["id"]]
    assert read(path, features, quote=None)["second"] == [second for _, second in pairs]


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("above", [1, 300])
@pytest.mark.parametrize(
    "row",
    [
        ["Hi,\nthanks for the help", "0"],
        ["Dear Bob,\nthanks", "ann"],
        ["Hello,\nI love it", "pos"],
        ["bob", "Hi\nRegards,"],
        ["pos", "Thanks\nBest,Ann"],
        ["g", "def g():\n    return h(a,b)"],
        ["int a,\nint b", "c"],
    ],
    ids=repr,
)
def test_letters_and_code_from_pythons_csv_module_are_one_cell(tmp_path, delimiter, above, row):
    rows = [["pos", "pos"]] * above + [[cell.replace(",", delimiter) for cell in row]]
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows([["a", "b"], *rows])
    found = read(save(tmp_path, content.getvalue()), {"a": "str", "b": "str"})
    assert list(map(list, zip(*found.values(), strict=True))) == rows


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize(("delimiter", "cell"), [(",", "a,1\nb,2\nc"), (";", "a;1\nb"), ("\t", "a\t\nb")])
def test_skipping_delivers_no_piece_of_a_cell(tmp_path, scan, delimiter, cell):
    rows = [["text", "n"], *[["above", 1]] * 20, [cell, 0], ["below", 1]]
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows(rows)
    with pytest.warns(UserWarning, match="Skipped: .*line 22: .*runs over"):
        assert read(save(tmp_path, content.getvalue()), on_error="skip", scan=scan)["text"] == ["above"] * 20 + [
            "below"
        ]


@pytest.mark.parametrize("lines", ['ham,"See you\nspam,Win a 42"', '1\t"a\nb\t2"'])
def test_a_doubtful_row_that_is_not_prose_is_an_error(tmp_path, lines):
    delimiter = "," if "," in lines else "\t"
    path = save(tmp_path, f"label{delimiter}text\n{lines}\n" + f"ham{delimiter}a\nspam{delimiter}b\n" * 2)
    with pytest.raises(tfr.CorruptRecordError, match=r"line 2: .*quote=None"):
        read(path, {"text": "str"})
    assert [len(read(path, {"text": "str"}, quote=quote)["text"]) for quote in ('"', None)] == [5, 6]


@pytest.mark.parametrize("text", ["It cost 1,000\nin all", 'A "5",5\nin all', "Sizes 4,5\nfit\nwell"])
def test_prose_that_happens_to_end_a_line_in_a_number_is_read(tmp_path, text):
    csv.writer(content := io.StringIO()).writerows([["text", "stars"], ["Good", 4], [text, 5]])
    assert read(save(tmp_path, content.getvalue())) == {"text": ["Good", text], "stars": [4, 5]}


def test_a_stray_quote_above_the_data_drops_no_row_silently(tmp_path):
    with pytest.raises(tfr.CorruptRecordError, match=r"line 2: .*quote=None"):
        read(save(tmp_path, '# scores\n"Stop" he said,1\nb,2\nc,3\nb,4\n'))
    with pytest.raises(tfr.CorruptRecordError, match=r"could each be a row.*quote=None"):
        read(save(tmp_path, 'id\t"text\n1\tb"\n2\tc\n3\td\n'))


@pytest.mark.parametrize("place", [0, 1, 200])
@pytest.mark.parametrize("text", ['"Stop," she said.', '"Never closed', '"HI BABE"WHAT "U" DOIN'])
def test_a_quote_that_is_text_names_the_option(tmp_path, place, text):
    texts = [f"message {number % 7}" for number in range(201)]
    texts[place] = text
    path = save(tmp_path, "".join(f"ham\t{one}\n" for one in texts))
    with pytest.raises(tfr.CorruptRecordError, match=rf"line {place + 1}: .*quote=None"):
        read(path)
    assert read(path, quote=None) == {"column_0": ["ham"] * 201, "column_1": texts}


def test_quotes_that_join_cells_name_the_option(tmp_path):
    path = save(tmp_path, 'n\tfirst\tsecond\n1\ta\tb\n2\t"opens\tcloses"\n3\ta\tb\n')
    with pytest.raises(
        tfr.CorruptRecordError, match=r"line 3: expected 3 fields, found 2. It would fit with quote=None"
    ):
        read(path)
    assert read(path, quote=None)["second"] == ["b", 'closes"', "b"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("names", [("id", "text"), ("text", "label"), ("label", "text"), ("id", "text", "label")])
def test_prose_with_line_ends_reads_with_no_complaint(tmp_path, delimiter, names):
    rng = random.Random(0)
    words = ["so", "well,", "then;", "it", '"good"', "5", "\n", "\n", "\r\n"]
    texts = [f"It {' '.join(rng.choices(words, k=rng.randrange(9)))} ends" for _ in range(400)]
    writer = csv.DictWriter(content := io.StringIO(), names, extrasaction="ignore", delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"id": number, "text": text, "label": "good"} for number, text in enumerate(texts))
    assert read(save(tmp_path, content.getvalue()), {"text": "str"}) == {"text": texts}


def test_opening_a_file_of_quoted_line_ends_splits_few_rows_into_cells(tmp_path, monkeypatch):
    split, cells = [], Dialect.cells
    monkeypatch.setattr(Dialect, "cells", lambda self, row: split.append(row) or cells(self, row))
    path = save(tmp_path, "id,text\n" + "".join(f'{number},"one line\nand another"\n' for number in range(3000)))
    assert len(tfr.CSVDataset(path)) == 3000
    assert len(split) < 150


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (r'"he said \"hi\", then left"', 'he said "hi", then left'),
        (r'"a \", b"', 'a ", b'),
        (r"a\,b", "a,b"),
    ],
)
def test_escapes_name_the_option(tmp_path, cell, value):
    path = save(tmp_path, f"id,text\n1,{cell}\n2,plain\n3,other\n")
    with pytest.raises(tfr.CorruptRecordError, match=r'line 2: .*escape="\\\\"'):
        read(path)
    assert read(path, escape="\\")["text"] == [value, "plain", "other"]


def test_an_escape_before_no_mark_is_text(tmp_path):
    path = save(tmp_path, 'n,text\n\\N,C:\\dir\n1,"a ""b"" \\\\"\n2,a""\\"\n')
    found = read(path, {"n": tfr.Fixed("int64", default=-1), "text": "str"}, escape="\\")
    assert found == {"n": [-1, 1, 2], "text": ["C:\\dir", 'a "b" \\', 'a"""']}
    assert read(save(tmp_path, 'n,text\n1,"a""b"\n'), escape='"')["text"] == ['a"b']


@settings(max_examples=100)
@given(
    rows=st.lists(st.lists(st.text(",\t\"'\r\na\\", max_size=5), min_size=2, max_size=2), min_size=1, max_size=5),
    quote=st.sampled_from("\"'"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL, csv.QUOTE_NONE]),
    doublequote=st.booleans(),
)
def test_what_pythons_csv_module_escapes_comes_back(tmp_path, rows, quote, quoting, doublequote):
    rows, content = [["row", *row] for row in rows], io.StringIO(newline="")
    marks = {"delimiter": "\t", "quotechar": quote, "escapechar": "\\"}
    csv.writer(content, quoting=quoting, doublequote=doublequote, **marks).writerows(rows)
    path, features = save(tmp_path, content.getvalue()), {"row": tfr.Fixed("str", (3,), default="")}
    assert read(path, features, header=False, delimiter="\t", quote=quote, escape="\\") == {"row": rows}


@pytest.mark.parametrize(
    "options",
    [{"quote": ""}, {"quote": "ab"}, {"quote": ","}, {"quote": " "}, {"escape": "\n"}, {"short_rows": 1}],
    ids=str,
)
def test_marks_that_cannot_work_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        tfr.CSVDataset(save(tmp_path, "a,b\n1,2\n"), **options)


@pytest.mark.parametrize(
    ("name", "named", "options", "for_pandas"),
    [
        ("quote_merges.tsv", "quote=None", {"quote": None}, {"sep": "\t", "quoting": csv.QUOTE_NONE}),
        ("quote_opens.tsv", "quote=None", {"quote": None}, {"sep": "\t", "quoting": csv.QUOTE_NONE}),
        ("spark_escape.csv", "escape=", {"escape": "\\"}, {"escapechar": "\\"}),
        ("ragged.tsv", "short_rows=True", {"short_rows": True, "header": True}, {"sep": "\t", "na_filter": False}),
        (
            "spaces_and_tab.data",
            'delimiter="whitespace"',
            {"delimiter": "whitespace"},
            {"sep": r"\s+", "names": [f"column_{field}" for field in range(5)], "na_values": "?"},
        ),
    ],
)
def test_reported_files_name_the_option_that_reads_them_as_pandas_does(real_data, name, named, options, for_pandas):
    pandas = pytest.importorskip("pandas", reason="pandas, the oracle, is not installed")
    path = real_data / "cases" / "csv" / name
    with pytest.raises(tfr.DataError, match=named):
        read(path)
    assert repr(read(path, **options)) == repr(pandas.read_csv(path, **for_pandas).to_dict("list"))
