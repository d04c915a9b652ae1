"""Whether there is a header, and how features find their columns in one file or several."""

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import read, save

REVIEWS = "".join(f"review {'x' * i},{'pos' if i % 2 else 'neg'}\n" for i in range(1, 30))
TF_IRIS = "3,2,setosa\n6.5,2.5,2\n5.0,2.25,1\n4.5,2.5,0\n"


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("a,b", "1,2\n"),
        ("name,age", "ann,30\nbob,25\n"),
        ("district,2021", "AK-1,-14.6\nAL-1,-31.9\nAL-2,3\n"),
        ("Country,2019,2020", "France,67.2,67.4\nChad,15.9,16.4\nPeru,32.5,33\n"),
        ("0,1,2,label", "0.5,0.1,0.2,1\n0.3,0.2,0.1,0\n0.9,0.8,0.7,1\n"),
        ("text,label", REVIEWS),
        ("day,city", "2024-01-01,Rome\n2024-01-02,Oslo\n2024-01-03,Bern\n"),
    ],
)
def test_a_header_is_told_from_data(tmp_path, header, body):
    found = read(save(tmp_path, f"{header}\n{body}"))
    assert list(found) == header.split(",")
    assert {len(values) for values in found.values()} == {body.count("\n")}


@pytest.mark.parametrize(
    "body",
    [
        "1,2\n",
        "ann,30\n",
        "1,2\n3,4\n5,6\n7,8\n",
        "5,3,a\n4.5,3.5,a\n",
        "ann,30\nbob,25\n",
        "AK-1,12\nAL-1,-31.9\nAL-2,3.5\nAL-3,1.5\n",
        "Rome,2021\nOslo,1999\nBern,2005\nNice,2010\n",
        "ann,1,\nbob,1,2\ncyd,3,4\n",
        "NA,1\n2,3\n",
        "0,1,2\n3,4,5\n6,7,8\n",
        REVIEWS,
    ],
)
@pytest.mark.parametrize("title", ["", "# made in May\n", "Results\n\n", "Results,\n,\n"])
def test_no_row_of_data_is_taken_for_a_header(tmp_path, title, body):
    assert len(read(save(tmp_path, title + body))["column_0"]) == body.count("\n")


@pytest.mark.parametrize(
    "content",
    [
        TF_IRIS,
        "name,city\nann,rome\nbob,oslo\n",
        "0,1\n0.1,0.99\n0.2,0.98\n0.3,0.96\n",
        "gene,0.5,1.0\nBRCA1,0.3,0.2\nTP53,0.1,0.9\n",
        "country,2020,2021\n",
        ",0\n0,50.5\n1,49.5\n2,50.25\n",
        "0\n50.5\n49.5\n50.25\n",
        "0,1,2\n7,1,9\n0,4,2\n3,3,8\n",
        "0,1,2\n7,1,9\n",
        ",0,1\n0,120,200\n1,130,110\n2,250,101\n",
        "n/k,setosa\n4.9,setosa\n4.7,setosa\n",
    ],
)
def test_an_open_case_asks(tmp_path, content):
    path, rows = save(tmp_path, content), content.count("\n")
    with pytest.raises(tfr.DataError, match=r"line 1 .*header=True.*header=False.*skip_rows=1"):
        read(path)
    assert len(tfr.CSVDataset(path, header=True)) == rows - 1
    assert len(tfr.CSVDataset(path, skip_rows=1, header=False)) == rows - 1
    assert len(tfr.CSVDataset(path, header=False, on_error="skip")) == rows


@pytest.mark.parametrize(
    ("first", "message"),
    [("Results", "1 fields.*skip_rows=1"), ("5;3;1", "1 fields.*delimiter="), ("Results,,", "skip_rows=1")],
)
def test_a_first_line_that_may_be_a_damaged_row_is_not_dropped(tmp_path, first, message):
    with pytest.raises(tfr.DataError, match=f"line 1 .*{message}"):
        read(save(tmp_path, f"{first}\n1,2,3\n4,5,6\n7,8,9\n"))


@pytest.mark.parametrize("content", ["Frage,Antwort\nwer,ich\nwo,hier\n", "q,a\nwho,me\n", "q,a\n", "Frage,1\nwer,2\n"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"features": {"x": "str", "y": "bytes"}},
        {"record_defaults": [[""], [""]]},
        {"features": {"x": tfr.Fixed("str", 2)}},
    ],
)
def test_columns_that_are_all_declared_as_text_ask_about_the_header(tmp_path, content, arguments):
    path = save(tmp_path, content)
    with pytest.raises(tfr.DataError, match=r"line 1 .*header=True.*header=False"):
        tfr.CSVDataset(path, **arguments)
    assert len(tfr.CSVDataset(path, header=False, **arguments)) == content.count("\n")


def test_text_that_shows_whether_it_has_a_header_is_not_asked_about(tmp_path):
    features = {"text": "str", "label": "str"}
    for content in REVIEWS, f"text,label\n{REVIEWS}":
        assert len(tfr.CSVDataset(save(tmp_path, content), features)) == 29


@pytest.mark.parametrize("cell", ["北京", "ひらがな", "москва", "other"])
@pytest.mark.parametrize("rows", [2, 60])
def test_one_odd_cell_does_not_put_a_header_in_doubt(tmp_path, cell, rows):
    body = "".join(f"AL-{number},{number}.5\n" for number in range(rows))
    found = read(save(tmp_path, f"district,2021\n{cell},-14.5\n{body}"))
    assert (found["district"][0], len(found["2021"])) == (cell, rows + 1)


def test_a_row_of_group_names_above_the_header(tmp_path):
    path = save(tmp_path, "Details,Values\ndistrict,2021\nAK-1,-14.5\nAL-1,-31.5\nAL-2,3\n")
    assert read(path, {"2021": "float32", "district": "str"})["2021"] == [-14.5, -31.5, 3]
    with pytest.raises(tfr.DataError, match=r"line 2 .*second header.*skip_rows=1"):
        read(path)


def test_the_counts_above_tensorflows_iris_file(tmp_path):
    path, features = save(tmp_path, TF_IRIS), {"x": tfr.Fixed("float32", (2,)), "y": "int64"}
    with pytest.raises(tfr.DataError, match="skip_rows=1"):
        read(path, features)
    assert read(path, features, skip_rows=1) == {"x": [[6.5, 2.5], [5, 2.25], [4.5, 2.5]], "y": [2, 1, 0]}
    assert read(path, {"y": "int64"}, header=True, names=["a", "b", "y"]) == {"y": [2, 1, 0]}


def test_a_value_that_equals_a_name_does_not_make_a_header(tmp_path):
    assert read(save(tmp_path, "a,1\nb,2\n"), names=["a", "n"]) == {"a": ["a", "b"], "n": [1, 2]}
    with pytest.raises(tfr.FeatureError, match="no column has that name"):
        read(save(tmp_path, "kind,n\ncat,1\ndog,2\n"), {"cat": "str"})


def test_a_misspelt_name_does_not_turn_the_header_into_data(tmp_path):
    with pytest.raises(tfr.DataError, match="header="):
        read(save(tmp_path, "text,label\nhi,a\nho,b\n"), {"text": "str", "lable": "str"})


def test_features_pick_by_name_in_any_order(tmp_path):
    features = {"c": "bytes", "ba": tfr.Stack(["b", "a"], "float64"), "a": "uint8", "ok": "bool"}
    found = read(save(tmp_path, "a,b,c,unused,ok\n1,2.5,x,?,TRUE\n3,4,y,?,0\n"), features)
    assert found == {"c": [b"x", b"y"], "ba": [[2.5, 1], [4, 3]], "a": [1, 3], "ok": [True, False]}


def test_features_take_unnamed_columns_in_order(tmp_path):
    features = {"grid": tfr.Fixed("int64", (2, 2), default=[[5, 6], [7, 8]]), "words": tfr.Fixed("str", (2,))}
    assert read(save(tmp_path, "1,2,,4,a,b\n"), features) == {"grid": [[[1, 2], [7, 4]]], "words": [["a", "b"]]}


def test_columns_without_a_name_are_numbered(tmp_path):
    assert read(save(tmp_path, ",a\n0,5\n1,6\n")) == {"column_0": [0, 1], "a": [5, 6]}


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("a,b\n1,2\n", {"features": {"c": "int64"}}, 'feature "c".*The columns are: "a", "b"'),
        ("a,b\n1,2\n", {"features": {"a": tfr.Fixed("int64", (2,))}}, "Stack.*skip_rows="),
        ("a,a\n1,2\n", {}, "names="),
        ("a,a\n1,2\n", {"features": {"a": "int64"}}, "names="),
        ("1,2\n", {"features": {"a": "int64"}}, "take 1 columns in order, and the file has 2"),
        ("1,2\n", {"names": ["a"]}, "names= has 1"),
        ("1,2\n", {"record_defaults": [[0]] * 3}, "take 3 columns"),
        ("1,2\n", {"features": {"a": tfr.VarLen("int64")}}, "Fixed or Stack"),
        ("1,2\n", {"features": {"a": "int64"}, "record_defaults": [[0]]}, "not both"),
        ("1,2\n", {"header": 0}, "skip_rows="),
        ("1,2\n", {"delimiter": "::"}, "one ASCII character"),
        ("1,2\n", {"decimal": "'"}, "decimal must"),
        ("1,2\n", {"names": "ab"}, "list of distinct names"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, content, arguments, message):
    with pytest.raises(ValueError, match=message):
        tfr.CSVDataset(save(tmp_path, content), **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"features": {"a": "int64", "b": "float32"}},
        {"record_defaults": [[0], [0.0]]},
        {"names": ["a", "b"]},
        {"names": ["p", "q"], "header": True},
    ],
)
@pytest.mark.parametrize("buffer", [0, 10])
def test_each_file_has_its_own_order_case_and_dialect(tmp_path, arguments, buffer):
    contents = ["", "a,b\n1,10\n2,20\n", "B,A\n30,3\n", "a,b\n", "\ufeffb;a\r\n40,5;4\r\n", "\n"]
    for number, content in enumerate(contents):
        save(tmp_path, content, f"{number}.csv")
    found = read(tmp_path, min_after_dequeue=buffer, **arguments)
    assert sorted(zip(*found.values(), strict=True)) == [(1, 10), (2, 20), (3, 30), (4, 40.5)]


@pytest.mark.parametrize(
    ("second", "message"),
    [("a\n1\n", 'feature "b"'), ("a,b,c\n1,2,3\n", 'first file lacks: "c"'), ("1,2\n3,4\n", "has none")],
)
def test_a_file_with_other_columns_is_named(tmp_path, second, message):
    save(tmp_path, "a,b\n1,2\n", "1.csv")
    save(tmp_path, second, "2.csv")
    with pytest.raises(tfr.DataError, match=f"2.csv.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize("content", ["", "\n\n", "a,b\n", "a,b"])
@pytest.mark.parametrize(
    "arguments", [{}, {"features": {"a": "int64"}}, {"record_defaults": [[0], [0]]}, {"names": ["a", "b"]}]
)
def test_a_file_with_no_rows_gives_none(tmp_path, content, arguments):
    dataset = tfr.CSVDataset(save(tmp_path, content), **arguments)
    assert (len(dataset), list(dataset)) == (0, [])


@pytest.mark.parametrize("arguments", [{}, {"header": True}, {"features": {"x": "float32"}}])
def test_a_header_that_leaves_out_rs_row_names(tmp_path, arguments):
    path = save(tmp_path, '"x" "y"\n"1" 1.5 2\n"2" 2.5 3\n')
    with pytest.raises(tfr.DataError, match='delimiter=" "'):
        read(path, **arguments)
    with pytest.raises(tfr.DataError, match=r'row names.*skip_rows=1 and names=\["row", "x", "y"\]'):
        read(path, delimiter=" ", **arguments)
    assert read(path, delimiter=" ", skip_rows=1, names=["row", "x", "y"])["x"] == [1.5, 2.5]


@pytest.mark.parametrize("values", [[0], [0, 1], [0, 1, 2, 3], [0, 0.5, 1]])
def test_one_column_that_counts_from_zero_is_data(tmp_path, values):
    assert read(save(tmp_path, "\n".join(map(str, values)))) == {"column_0": values}
