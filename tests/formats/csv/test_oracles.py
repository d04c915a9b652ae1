"""The same values as TensorFlow, pandas, and Python's csv module and float."""

import csv
import gzip
import io
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torch_tfrecord as tfr
from tests.formats.csv.reading import read, save

INT, FLOAT, DOUBLE = np.array([], np.int32), np.array([], np.float32), np.array([], np.float64)
AS_TENSORFLOW = {"header": False, "delimiter": ",", "decimal": "."}


def ours(folder, content, defaults, **options):
    try:
        return list(read(save(folder, content), record_defaults=defaults, **AS_TENSORFLOW, **options).values())
    except tfr.DataError:
        return "error"


def decode_csv(tf, line, defaults):
    try:
        return [column.numpy().tolist() for column in tf.io.decode_csv([line], defaults)]
    except tf.errors.InvalidArgumentError:
        return "error"


@pytest.mark.parametrize(
    ("default", "cells"),
    [
        (INT, [" 1", "1\t", "+1", "-0", "007", '"1"', " ", "", "0x10", "1_0", "- 1", "True", "\u0661", "7.4"]),
        (INT, ["2147483647", "2147483648", "-2147483648", "-2147483649"]),
        (np.array([], np.int64), [str(2**63 - 1), str(2**63), str(-(2**63)), str(-(2**63) - 1), str(2**64 + 1)]),
        (
            FLOAT,
            [" 1 ", "+1", ".5", "5.", "1E3", "nan", "NaN", "-nan", "inf", "+INF", "-Infinity", "3.4028235e38", "1e-50"],
        ),
        (FLOAT, ["1.00000005960464477539062500001", "0." + "123" * 9, " ", "1e", "1d3", "1f", "1_0", "NA", "null"]),
        (DOUBLE, ["0.1", "1e308", "4.9e-324", "2.2250738585072011e-308", "9007199254740993"]),
        ([7], ["", '""', "3"]),
        ([0.5], ["", '""', "3"]),
        ([b"none"], ["", '""', "a", '"a,b"', '"a""b"', '"a\r\nb"', '" a "', "a\\", "#a", "a\0b", '"a"b', '"a', "a,b"]),
        (np.array([], "S1"), ["", '""']),
    ],
)
def test_cells_parse_as_in_decode_csv(tf, tmp_path, default, cells):
    for cell in cells:
        line, defaults = f"1,{cell}", [[0], default]
        assert repr(ours(tmp_path, line, defaults)) == repr(decode_csv(tf, line, defaults)), cell


@pytest.mark.parametrize(
    ("line", "default", "value"),
    [
        ("1.0,1", [0], 1),
        ("1e3,1", [0], 1000),
        ("NA,1", [0.5], 0.5),
        (" ,1", [7], 7),
        ("\ufeff5,1", [0], 5),
        ("5,1,", [0], 5),
        (" a ,1", [b""], b"a"),
        ('5" disk,1', [b""], b'5" disk'),
        (' "a" ,1', [b""], b"a"),
        ("0x10,1", [0.0], None),
        ("1e39,1", [0.0], None),
        ("1e400,1", DOUBLE, None),
        ("TRUE,1", [0.0], 1),
        ("nan(1),1", [0.0], None),
    ],
)
def test_the_documented_differences_from_decode_csv(tf, tmp_path, line, default, value):
    found = ours(tmp_path, line, [default, [0]])
    assert found == ("error" if value is None else [[value], [1]])
    assert found != decode_csv(tf, line, [default, [0]])


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_file_reads_as_in_csv_dataset(tf, tmp_path, compress):
    path = save(tmp_path, compress(b'"a\nb",c,d\r\n1,"x\r\ny",2.5\r,,\nnil,\xff,"nil"\n4,"""",1e3'))
    defaults, kind = [[9], [b"-"], [0.5]], "" if compress is bytes else "GZIP"
    rows = tf.data.experimental.CsvDataset(path, defaults, kind, header=True, na_value="nil").batch(10)
    expected = [column.tolist() for column in next(rows.as_numpy_iterator())]
    assert list(read(path, record_defaults=defaults, header=True, na_values="nil").values()) == expected


def test_record_defaults_set_the_types(tf, tmp_path):
    defaults = [[0], 0.0, [], [""], b"", np.int32(1), np.zeros(1), torch.int16, tf.constant([2]), tf.float64, tf.string]
    features = tfr.CSVDataset(save(tmp_path, ",".join("1" * 11)), record_defaults=defaults).features
    assert [(spec.dtype, spec.default) for spec in features.values()] == [
        *[("int64", 0), ("float32", 0), ("float32", None), ("str", ""), ("bytes", b""), ("int32", 1)],
        *[("float64", 0), ("int16", None), ("int32", 2), ("float64", None), ("bytes", None)],
    ]
    with pytest.raises(ValueError, match="one value or none"):
        tfr.CSVDataset(save(tmp_path, "1"), record_defaults=[[1, 2]])


@pytest.mark.parametrize(
    ("name", "arguments", "for_pandas"),
    [
        ("iris.data", {}, {"header": None, "names": [f"column_{i}" for i in range(5)]}),
        ("iris_training.csv", {"skip_rows": 1, "names": list("abcde")}, {"skiprows": 1, "names": list("abcde")}),
        ("mtcars.csv", {}, {}),
        ("partisan_lean_bom_crlf.csv", {}, {}),
        ("tfx_multi_line.csv", {}, {}),
        ("winequality-red.csv", {}, {"sep": ";"}),
    ],
)
def test_real_files_read_as_in_pandas(real_data, name, arguments, for_pandas):
    pandas = pytest.importorskip("pandas", reason="pandas, the oracle, is not installed")
    table = pandas.read_csv(real_data / "csv" / name, **for_pandas)
    expected = {key: column.astype("float32") if column.dtype == float else column for key, column in table.items()}
    found = read(real_data / "csv" / name, **arguments)
    assert repr(found) == repr({key: column.tolist() for key, column in expected.items()})


def test_the_real_iris_file_asks_about_its_first_line(real_data):
    with pytest.raises(tfr.DataError, match=r"120,4,setosa.*skip_rows=1"):
        tfr.CSVDataset(real_data / "csv" / "iris_training.csv")


CELLS = st.text(',;\t|"\r\n a1.\\é\0', max_size=6)


@settings(max_examples=100)
@given(
    rows=st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=1, max_size=6)),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_pythons_csv_module_writes_comes_back(tmp_path, rows, delimiter, line_end, quoting):
    if quoting == csv.QUOTE_MINIMAL:
        rows = [[cell.strip(" \t") for cell in row] for row in rows]
    rows = [["rownumber", *row] for row in rows]
    content = ""
    for row in rows:
        csv.writer(line := io.StringIO(newline=""), delimiter=delimiter, quoting=quoting).writerow(row)
        content += line.getvalue().removesuffix("\r\n") + line_end
    features = {"row": tfr.Fixed("str", (len(rows[0]),), default="")}
    assert read(save(tmp_path, content), features, header=False, delimiter=delimiter) == {"row": rows}


def nearest_float32(text):
    exact, near = Fraction(text), np.float32(float(text))
    neighbours = [np.nextafter(near, np.float32(way)) for way in (-math.inf, math.inf)]
    return float(min([near, *neighbours], key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) % 2)))


def test_floats_are_rounded_once_and_correctly(tmp_path):
    random = np.random.default_rng(0)
    texts = [repr(x) for x in (random.standard_normal(1500) * 10.0 ** random.integers(-44, 37, 1500)).tolist()]
    texts += [f"{x:.{i % 25}f}" for i, x in enumerate(random.uniform(-1000, 1000, 1500))]
    for low in random.uniform(1, 10**6, 500).astype(np.float32):
        midway = f"{(float(low) + float(np.nextafter(low, np.float32(math.inf)))) / 2:.40f}"
        texts += [midway, midway + "1", midway[:18]]
    features = {"single": "float32", "double": "float64"}
    found = read(save(tmp_path, "".join(f"{text},{text}\n" for text in texts)), features)
    assert found["double"] == [float(text) for text in texts]
    assert found["single"] == [nearest_float32(text) for text in texts]


@settings(max_examples=100)
@given(st.text("0123456789+-.eE", min_size=2, max_size=7).filter(lambda text: text != "--" and text.count(".") < 2))
def test_a_cell_is_a_float_exactly_when_python_says_so(tmp_path, text):
    try:
        expected = [[1], [float(text)]] if math.isfinite(float(text)) else "error"
    except ValueError:
        expected = "error"
    assert ours(tmp_path, f"1,{text}", [[0], DOUBLE]) == expected
