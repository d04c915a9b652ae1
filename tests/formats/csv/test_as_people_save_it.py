"""A file as people save or type it gives the clean file's result, or a message that names the cause."""

import gzip
import math

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import dtypes, read, save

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
FOOTERS = {
    "totals": CLEAN + "Total,1240.75,5049\n",
    "totals and a note": CLEAN + "TOTAL,,5049\n\nSource: the ledger\nPrinted in May",
    "padded note": CLEAN + ",,\nSource: the ledger,,\n,,\n",
    "comment": CLEAN + "# 4 rows\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress((CLEAN + "Sum,1240.75,5049\r\n").encode()),
}
both_ways = pytest.mark.parametrize("features", [None, FEATURES], ids=["inferred", "declared"])


@both_ways
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(tmp_path, form, features):
    path = save(tmp_path, FORMS[form])
    assert read(path, features) == VALUES
    assert dtypes(path, features=features) == FEATURES


@both_ways
@pytest.mark.parametrize("form", FOOTERS)
def test_a_footer_is_left_out_with_a_warning(tmp_path, form, features):
    with pytest.warns(UserWarning, match=r"data.csv: line \d .* footer"):
        dataset = tfr.CSVDataset(save(tmp_path, FOOTERS[form]), features)
    assert [sample["name"] for sample in dataset] == VALUES["name"]
    assert len(dataset) == 4
    assert form == "gzip" or dataset.indexed()[3]["name"] == "dee"


def test_a_total_that_is_not_the_sum_is_data(tmp_path):
    with pytest.warns(UserWarning, match="line 6 .* read as data"):
        assert read(save(tmp_path, CLEAN + "Total,9,9\n"))["name"][-1] == "Total"


@both_ways
@pytest.mark.parametrize("line_end", ["\n", "\r\r\n"])
def test_a_cut_row_is_not_taken_for_a_footer(tmp_path, features, line_end):
    with pytest.raises(tfr.CorruptRecordError, match=r"expected 3 fields, found 1.*cut short.*footer"):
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


def test_only_a_bare_row_between_data_rows_warns(tmp_path, recwarn):
    assert len(read(save(tmp_path, 'a,b\n1,"x\n,\ny"\n3,z\n,\n'))["a"]) == 2
    assert not recwarn
    with pytest.warns(UserWarning, match="line 3 .*only delimiters"):
        assert read(save(tmp_path, "a,b\n1,1\n,\n3,3\n"))["a"] == [1, 3]
