"""Features chosen from the cells, and what happens when a later row contradicts them."""

import math

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import dtypes, read, save


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ("1 2 -3", "int64"),
        ("1 2 7.4", "float32"),
        ("1 NA 3", "float32"),
        ("NA NA", "float32"),
        ("1e3 inf", "float32"),
        ("16777217 NA", "float64"),
        ("1700000000.25 1", "float64"),
        ("9007199254740993 NA", "str"),
        ("99999999999999999999 1", "str"),
        ("true False", "bool"),
        ("true NA", "float32"),
        ("1.5 1e50 inf", "float64"),
        pytest.param("1.5 " + "9" * 400, "str", id="beyond float64"),
        ("cat 1 dog", "str"),
        ("2 3 4 5more " * 10, "str"),
        ("2024-01-02 2024-01-03", "str"),
        ("192.168.0.1 10.0.0.1", "str"),
    ],
)
def test_a_column_takes_a_dtype_that_holds_all_its_cells(tmp_path, cells, dtype):
    path = save(tmp_path, "x,y\n" + "".join(f"{cell},0\n" for cell in cells.split()))
    assert dtypes(path)["x"] == dtype
    assert len(read(path)["x"]) == len(cells.split())


def test_small_data_is_judged_by_every_row_of_every_file(tmp_path):
    save(tmp_path, "a,b\n" + "7,1\n" * 6000, "1.csv")
    save(tmp_path, "a,b\n" + "7,1\n" * 6000 + "7.4,\n", "2.csv")
    found = read(tmp_path)
    assert found["a"][-1] == pytest.approx(7.4) and math.isnan(found["b"][-1])


@pytest.mark.parametrize(
    ("cell", "spec"),
    [("7.4", '"float32"'), ("", 'tfr.Fixed("float32", default=float("nan"))'), ("seven", '"str"')],
)
def test_a_surprise_after_the_sample_shows_the_spec_to_pass(tmp_path, monkeypatch, cell, spec):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 1000)
    path = save(tmp_path, "a,b\n" + "7,1\n" * 6000 + f"{cell},1\n")
    assert dtypes(path)["a"] == "int64"
    with pytest.raises(tfr.FeatureError, match=r'data.csv, record 6000 .*line 6002, column 1 \("a"\)') as error:
        read(path)
    assert f'features={{"a": {spec}, ...}}' in str(error.value)
    assert len(read(path, {"a": eval(spec)})["a"]) == 6001


def test_a_stray_word_does_not_turn_numbers_into_text(tmp_path):
    path = save(tmp_path, "a,b\n" + "1.5,1\n" * 20 + "oops,1\n")
    with pytest.raises(tfr.FeatureError, match=r'line 22, column 1 .*"oops".*na_values='):
        tfr.CSVDataset(path)
    assert math.isnan(read(path, na_values="oops")["a"][-1])
    with pytest.warns(UserWarning, match="line 22"):
        assert read(path, on_error="skip")["a"] == [1.5] * 20


@pytest.mark.parametrize("failures", [1, 30])
def test_failed_formulas_do_not_turn_numbers_into_text_however_many(tmp_path, failures):
    path = save(tmp_path, "a,b\n1.5,1\n2.5,1\n" + "#DIV/0!,1\n" * failures)
    with pytest.raises(tfr.FeatureError, match=r'line 4, column 1 .*"#DIV/0!".*na_values='):
        tfr.CSVDataset(path, header=True)


def test_truth_values_with_gaps_are_ones_zeros_and_nan(tmp_path):
    assert repr(read(save(tmp_path, "x,y\n1,TRUE\n2,NA\n3,FALSE\n"))["y"]) == "[1.0, nan, 0.0]"


@pytest.mark.parametrize(
    ("cell", "features", "spec"),
    [("-1e50", {"x": "float32"}, "float64"), ("1e400", {"x": "float64"}, "str"), ("1e400", None, "str")],
)
def test_a_number_that_overflows_is_an_error(tmp_path, cell, features, spec):
    path = save(tmp_path, f"x,y\n-inf,1\n{cell},2\n")
    with pytest.raises(tfr.FeatureError, match=f'line 3, .*{cell}.*does not fit. Declare it as "{spec}"'):
        read(path, features)
    with pytest.warns(UserWarning, match="line 3"):
        assert read(path, features, on_error="skip")["x"] == [-math.inf]


def test_numbers_with_leading_zeros_are_text(tmp_path):
    path = save(tmp_path, "id,zip,phone,code,share\n0,00501,0171,250.01,0.5\n2,01010,,042,00.5\n3,94110,5,V30,0\n")
    assert read(path) == {
        "id": [0, 2, 3],
        "zip": ["00501", "01010", "94110"],
        "phone": ["0171", "", "5"],
        "code": ["250.01", "042", "V30"],
        "share": [0.5, 0.5, 0],
    }
    assert read(path, {"zip": "int64"})["zip"] == [501, 1010, 94110]


@pytest.mark.parametrize("usual", ["94110,0", "9.5,0", '"94110",0'])
@pytest.mark.parametrize("below", [0, 40])
def test_leading_zeros_after_the_sample_are_an_error(tmp_path, monkeypatch, usual, below):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 1000)
    path = save(tmp_path, "zip,n\n" + f"{usual}\n" * 6000 + "00501,0\n" + f"{usual}\n" * below)
    with pytest.raises(tfr.FeatureError, match=r'line 6002, column 1 .*"00501".*leading zeros.*{"zip": "str"'):
        read(path)
    assert read(path, {"zip": "float32"})["zip"][6000] == 501


def test_a_number_after_the_sample_that_float32_would_round_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 1000)
    path = save(tmp_path, "id,n\n,0\ninf,0\n" + "7,0\n" * 20_000 + "16777217,0\n")
    with pytest.raises(tfr.FeatureError, match=r'line 20004, column 1 .*"float64"'):
        read(path)
    assert read(path, {"id": tfr.Fixed("float64", default=0)})["id"][-1] == 16777217


def test_a_large_number_after_the_sample_that_float32_holds_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 1000)
    path = save(tmp_path, "x,n\n" + "0.5,0\n" * 20_000 + "20000000,0\n-2e7,0\n16777216,0\n")
    assert dtypes(path)["x"] == "float32"
    assert read(path)["x"][-3:] == [2e7, -2e7, 2**24]
