"""A file as people save or type it gives the clean file's result, or a message that names the cause."""

import gzip
import math

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import dtypes, read, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = "name,unit price,count\n"
BODY = "ann,1.5,3\nbob,-2.25,40\ncyd,1234.5,5000\ndee,7,6\n"
CLEAN = HEADER + BODY
VALUES = {"name": ["ann", "bob", "cyd", "dee"], "unit price": [1.5, -2.25, 1234.5, 7], "count": [3, 40, 5000, 6]}
FEATURES = {"name": "str", "unit price": "float32", "count": "int64"}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "space after the comma": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\nbob", "\n\n  \nbob") + "\n\n",
    "comment at the end": CLEAN + "# 4 rows\n",
    "notes at the end": CLEAN + ",,\nSource: the ledger\nPrinted in May",
    "code fence": f"```csv\n{CLEAN}```\n",
    "rows of delimiters": CLEAN.replace("\nbob", "\n,,\nbob") + ",,\n,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "title": "Sales in May\n" + CLEAN,
    "padded title": "Sales in May,,\n,,\n" + CLEAN,
    "export details": "# Exported: 2024-05-01\n# By: Ann, Bob\n" + CLEAN,
    "group names": ",Sales,\n" + CLEAN,
    "excel's hint": "sep=;\r\n" + GERMAN,
    "thousands": CLEAN.replace("1234.5,5000", '"1,234.5","5,000"'),
    "german thousands": GERMAN.replace("1234,5;5000", "1.234,5;5.000"),
    "french thousands": GERMAN.replace("1234,5;5000", "1\u202f234,5;5\xa0000"),
    "swiss thousands": CLEAN.replace("1234.5,5000", "1'234.5,5\u2019000"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "full-width digits": CLEAN.replace("40", "\uff14\uff10"),
}
both_ways = pytest.mark.parametrize("features", [None, FEATURES], ids=["inferred", "declared"])


@both_ways
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(tmp_path, form, features):
    path = save(tmp_path, FORMS[form])
    assert read(path, features) == VALUES
    assert dtypes(path, features=features) == FEATURES


@both_ways
@pytest.mark.parametrize("line_end", ["\n", "\r\r\n"])
def test_a_cut_row_is_not_taken_for_a_footer(tmp_path, features, line_end):
    with pytest.raises(tfr.CorruptRecordError, match=r"expected 3 fields, found 1.*cut short.*skip_footer="):
        read(save(tmp_path, (CLEAN + "ev").replace("\n", line_end)), features)


@pytest.mark.parametrize("header", ["NAME,Unit Price,COUNT", "name , unit  price ,count ", "Name,unit_price,Count"])
def test_names_match_in_another_case_or_spacing(tmp_path, header):
    assert read(save(tmp_path, f"{header}\n{BODY}"), FEATURES) == VALUES


def test_an_exact_name_wins_and_digits_stay_apart(tmp_path):
    path = save(tmp_path, "x,X,f11\n1,2,3\n")
    assert read(path, {"X": "int64", "x": "int64"}) == {"X": [2], "x": [1]}
    with pytest.raises(tfr.FeatureError, match="no column has that name"):
        read(path, {"f1_1": "int64"})


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    path = save(tmp_path, "n,m\n5.0,1\n-3.,1\n1.2E+03,1\n9007199254740993.00,1\n")
    assert read(path, {"n": "int64"}) == {"n": [5, -3, 1200, 2**53 + 1]}


@pytest.mark.parametrize("cell", ["7.4", "7.0000000000000000001", "1e-400", "1e19", "1e9999999999"])
def test_no_other_float_becomes_an_integer(tmp_path, cell):
    with pytest.raises(tfr.FeatureError, match=r"line 3, column 1 .*expected int64"):
        read(save(tmp_path, f"n,m\n1,1\n{cell},1\n"), {"n": "int64"})


@pytest.mark.parametrize("cell", ["", '""', " ", "NA", "N/A", "n/a", "#N/A", "NaN", "null", "NULL", "None", "?", "-"])
def test_usual_spellings_of_missing(tmp_path, cell):
    path = save(tmp_path, f"a,b\n1,2\n{cell},3\n")
    first, gap = read(path)["a"]
    assert first == 1 and math.isnan(gap)
    assert read(path, {"a": tfr.Fixed("int64", default=-1)}) == {"a": [1, -1]}
    with pytest.raises(tfr.FeatureError, match=r"line 3, column 1 .*default="):
        read(path, {"a": "int64"})


def test_na_is_text_in_a_column_of_text_unless_listed(tmp_path):
    path = save(tmp_path, "country,n\nNA,-999\nFR,2\n")
    assert read(path) == {"country": ["NA", "FR"], "n": [-999, 2]}
    features = {"country": tfr.Fixed("str", default="?"), "n": tfr.Fixed("int64", default=0)}
    assert read(path, features, na_values=["NA", -999]) == {"country": ["?", "FR"], "n": [0, 2]}


@both_ways
@pytest.mark.parametrize(
    ("content", "mark", "other"),
    [
        ('name,unit price,count\nann,"1,250",1\n', ",", "."),
        ("name;unit price;count\nann;1,250;1\n", ",", "."),
        ("name;unit price;count\nann;1.250;1\n", ".", ","),
    ],
)
def test_a_mark_that_reads_two_ways_is_asked_about(tmp_path, features, content, mark, other):
    path = save(tmp_path, content)
    with pytest.raises(tfr.FeatureError, match=r"line 2, column 2 .*decimal=.*thousands"):
        read(path, features)
    assert read(path, features, decimal=mark)["unit price"] == [1.25]
    assert read(path, features, decimal=other)["unit price"] == [1250]
    assert read(path, {"count": "int64"}) == {"count": [1]}


def test_the_first_decimal_comma_may_come_late(tmp_path):
    assert read(save(tmp_path, "a;b\n" + "1;2\n" * 200 + "7,5;2\n"))["a"][-2:] == [1, 7.5]


def test_one_column_of_decimal_commas(tmp_path):
    assert read(save(tmp_path, "x\n1,5\n2\n3,25\n")) == {"x": [1.5, 2, 3.25]}
    with pytest.raises(tfr.DataError, match=r"If it is a title.*delimiter=.*decimal commas"):
        read(save(tmp_path, "x\n1,5\n2,5\n3,25\n"))


def test_lists_of_labels_are_not_taken_for_fractions(tmp_path):
    path = save(tmp_path, "text\tlabels\tid\n" + "a\t3\t1\nb\t17\t2\nc\t4\t3\nd\t8,20\t4\n")
    with pytest.raises(tfr.FeatureError, match=r"line 5, column 2 .*decimal=.*str"):
        read(path)
    assert read(path, {"labels": "str"}) == {"labels": ["3", "17", "4", "8,20"]}


@pytest.mark.parametrize("delimiter", ["\t", "|"])
def test_pairs_of_ids_ask_for_the_decimal_mark(tmp_path, delimiter):
    path = save(tmp_path, "text labels\na 3,4\nb 0,17\nc 8,20\n".replace(" ", delimiter))
    with pytest.raises(tfr.FeatureError, match=r'line 2, column 2 .*"3,4".*list, declare "str".*decimal=","'):
        tfr.CSVDataset(path)
    assert read(path, decimal=".")["labels"] == ["3,4", "0,17", "8,20"]
    for found in read(path, decimal=","), read(path, {"labels": "float32"}):
        assert found["labels"] == pytest.approx([3.4, 0.17, 8.2])


@pytest.mark.parametrize(
    ("last", "values"),
    [
        ("0,0625\t1", [3.5, 1.25, 0.0625]),
        ("-2,5\t1", [3.5, 1.25, -2.5]),
        ("1.000,5\t1", [3.5, 1.25, 1000.5]),
        ("1,2,3\t1", ["3,5", "1,25", "1,2,3"]),
        ("7\t0.5", ["3,5", "1,25", "7"]),
    ],
)
def test_a_file_may_show_what_its_commas_are(tmp_path, last, values):
    assert read(save(tmp_path, f"x\ty\n3,5\t1\n1,25\t1\n{last}\n"))["x"] == values


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("above", [0, 200])
@pytest.mark.parametrize(("cells", "other"), [(["100", "107,138", "114,145,176"], 1), (["7", "101,205"], 0.5)])
def test_ids_of_three_digits_are_not_taken_for_thousands(tmp_path, on_error, above, cells, other):
    cells = cells[-1:] + ["5"] * above + cells
    path = save(tmp_path, "ids\tx\n" + "".join(f"{cell}\t{other}\n" for cell in cells))
    with pytest.raises(tfr.FeatureError, match=r'line 2, column 1 .*list, declare "str".*thousands, pass decimal="\."'):
        tfr.CSVDataset(path, on_error=on_error)
    assert read(path, {"ids": "str"})["ids"] == cells
    assert read(path, decimal=".")["ids"] == [int(cell.replace(",", "")) for cell in cells]


@pytest.mark.parametrize("proof", ["1,024", "-1,234", "1,234.5"])
def test_a_column_may_show_that_its_commas_mark_thousands(tmp_path, proof):
    path = save(tmp_path, f"n\tx\n101,205\t0.5\n{proof}\t0.5\n")
    assert read(path)["n"] == [101205, float(proof.replace(",", ""))]


def test_a_list_after_the_sample_is_not_taken_for_thousands(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 1000)
    path = save(tmp_path, "ids\tx\n" + "100\t0.5\n" * 6000 + "101,205\t0.5\n")
    with pytest.raises(tfr.FeatureError, match=r'line 6002, column 1 .*list, declare "str"'):
        read(path)


def test_spaces_separate_thousands_only_in_a_declared_number(tmp_path):
    path = save(tmp_path, "a,b\n100 200,1\n300 400,2\n")
    assert read(path, {"a": "int64"}) == {"a": [100200, 300400]}
    with pytest.raises(tfr.FeatureError, match="thousands, or several values"):
        read(path)


@both_ways
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-2.25", "(2.25)"), r"line 3, column 2 .*minus sign"),
        (CLEAN.replace("-2.25", "2.25-"), r"line 3, column 2 .*minus sign"),
        (CLEAN.replace("-2.25", "#DIV/0!"), r"line 3, column 2 .*#DIV/0!.*na_values="),
        (HEADER + ",EUR,pieces\n" + BODY, r"line 2, column .*(units|default=)"),
        (HEADER + ",-,-\n" + BODY, r"line 2 .*units.*skip_rows=2 and names="),
        (CLEAN + CLEAN, r"line 6, column 2 .*second header"),
        (CLEAN.replace("bob", "bob, jr"), r"line 3: expected 3 fields, found 4. Quote"),
        ("a 1 2\nb 3 4\nc 5 6\n", r'spaces between its columns.*delimiter=" "'),
        ("<!DOCTYPE html><html>", "HTML page"),
        (b"PK\x03\x04\x14\0", "spreadsheet"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, features, content, message):
    with pytest.raises(tfr.DataError, match=f"data.csv.*{message}"):
        read(save(tmp_path, content), features)


@both_ways
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_must_be_named(tmp_path, features, encoding):
    path = save(tmp_path, CLEAN.replace("bob", "Zoë").encode(encoding))
    with pytest.raises(tfr.DataError, match=r"data.csv.*line \d.*encoding="):
        read(path, features)
    assert read(path, features, encoding=encoding) == VALUES | {"name": ["ann", "Zoë", "cyd", "dee"]}


@pytest.mark.parametrize("content", ["größe,b\n1,2\n", "a,b\n1,2\n3\xa0000,4\n"])
def test_a_header_or_a_number_that_is_not_utf8_names_the_argument(tmp_path, content):
    with pytest.raises(tfr.DataError, match="encoding="):
        read(save(tmp_path, content.encode("cp1252")), {"a": "int64"})


def test_a_wrong_encoding_is_an_error_even_when_skipping(tmp_path):
    with pytest.raises(tfr.DataError, match="encoding="):
        read(save(tmp_path, "a,b\nZoë,1\n"), encoding="ascii", on_error="skip")


def test_control_characters_in_a_message_are_escaped(tmp_path):
    with pytest.raises(tfr.FeatureError) as error:
        read(save(tmp_path, "a,b\n1,1\n\x1b[2J,1\n"), {"a": "int64"})
    assert str(error.value).isprintable()


@pytest.mark.parametrize(
    ("listed", "missing", "other", "dtype"),
    [
        (-999, "-999.0", "-998", "float32"),
        (-999, "-9.99e2", "-998", "int64"),
        (-999.0, "-999", "999", "int64"),
        (-99.5, "-99,50", "99", "float64"),
        (1e50, "1E50", "1", "float32"),
        (2**63 - 1, f"+{2**63 - 1}", str(2**63 - 2), "int64"),
    ],
)
def test_numbers_in_na_values_match_by_value(tmp_path, listed, missing, other, dtype):
    path, features = save(tmp_path, f"a;b\n{missing};1\n{other};2\n"), {"a": tfr.Fixed(dtype, default=7)}
    assert read(path, features, na_values=[listed]) == {"a": [7, int(other)]}


def test_na_values_for_each_column_are_refused(tmp_path):
    with pytest.raises(ValueError, match="na_values must be a list"):
        read(save(tmp_path, CLEAN), na_values={"count": [3]})


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("above", [0, 1, 1200])
def test_a_bare_row_that_may_be_a_sample_is_an_error_at_any_depth(tmp_path, compress, above):
    path = save(tmp_path, compress(b"a,b\n" + b"1,2%1000b\n" % b"" * above + b",\n3,4\n"))
    with pytest.raises(tfr.DataError, match=f"line {above + 2}: .*only delimiters.*features="):
        tfr.CSVDataset(path)
    assert read(path, {"a": tfr.Fixed("int64", default=-1)})["a"][-2:] == [-1, 3]
    assert read(path, {"a": "int64"})["a"] == [1] * above + [3]


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize("below", [1, 5000])
def test_bare_rows_at_the_end_or_inside_quotes_are_no_error(tmp_path, scan, below):
    path = save(tmp_path, 'a,b\n1.5,"x\n,\ny"\n3,z\n' + f",{'':100}\n" * below)
    assert read(path, scan=scan) == {"a": [1.5, 3], "b": ["x\n,\ny", "z"]}
