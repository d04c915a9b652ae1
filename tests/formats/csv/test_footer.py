"""The lines at a file's end: asked about or left out alike, whatever its size and however it is read."""

import gzip
import itertools
import json
import warnings

import pytest

import torch_tfrecord as tfr
from tests.cli.conftest import run  # noqa: F401
from tests.formats.csv.reading import columns, read, save
from tests.support import worker_iterator

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL, LARGE = 5, 1200  # rows of a kilobyte. A file of over 1 MiB is not read whole when it is opened.
FEATURES = {"name": "str", "n": "int64"}
sizes = pytest.mark.parametrize("rows", [SMALL, LARGE])
stored = pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])


def table(rows, end="", first=0):
    return ("name,n\n" + "".join(f"{'r' * 1000},{n}\n" for n in range(first, first + rows)) + end).encode()


@sizes
@stored
@pytest.mark.parametrize(
    ("end", "lines"),
    [
        ("Total,7", 1),
        ('"Grand total:",10\r\n\r\n', 1),
        ("TOTAL sales,7\n,\n,\n", 1),
        ("Total,12\nAverage,4\n", 2),
        ("Subtotal,12\nTotal,12\nMean,4\nCount,3\nMax,5\n,\n", 5),
        ('Sum,7\n\n"Source:\nthe ledger"\n', 4),
        ("\nSource: the ledger,\n", 1),
    ],
)
def test_a_last_row_that_may_be_no_data_is_asked_about(tmp_path, rows, compress, end, lines):
    path = save(tmp_path, compress(table(rows, end)))
    for on_error in "raise", "skip":
        with pytest.raises(tfr.DataError, match=rf"data.csv: .* may be a .*skip_footer={lines} .*skip_footer=0"):
            tfr.CSVDataset(path, FEATURES, on_error=on_error)
    assert read(path, skip_footer=lines)["n"] == list(range(rows))


@sizes
@stored
@pytest.mark.parametrize("scheme", ["", "local://"])
def test_a_total_is_never_delivered_unasked_where_nothing_is_counted(tmp_path, rows, compress, scheme):
    save(tmp_path, compress(table(3)), "a.csv")
    save(tmp_path, compress(table(rows, "Total,7\n")), "b.csv")
    names, url = set(), f"{scheme}{tmp_path}"
    with pytest.raises(tfr.DataError, match=r"b\.csv: the last line .*skip_footer=1"):
        dataset = tfr.CSVDataset(url, FEATURES, scan=False)
        assert (rows, compress) == (LARGE, gzip.compress), "only there is the end out of sight"
        names.update(sample["name"] for sample in dataset)
    assert "Total" not in names
    assert read(url, FEATURES, scan=False, skip_footer=0)["name"][-1] == "Total"


@sizes
@stored
@pytest.mark.parametrize(
    "end", ["Total,1\nBP,2\n", "Totally,1\n", "Max,1\n", '"a\n\nTotal,1",2\n', '2,"a\n\nlast words"\n']
)
def test_rows_that_only_resemble_a_footer_are_data(tmp_path, rows, compress, end):
    found = read(save(tmp_path, compress(table(rows, end))), {"name": "str", "n": "str"})
    assert len(found["n"]) == rows + 1 + ("BP" in end)


@sizes
@stored
@pytest.mark.parametrize(("scheme", "scan"), [("", True), ("", False), ("local://", True), ("local://", False)])
@pytest.mark.parametrize(("end", "lines"), [('x,-1\r\n\r\n"unclosed\r\n', 3), ("\nSource: the ledger\n# end", None)])
def test_all_readers_together_get_each_row_above_the_footer_once(tmp_path, rows, compress, scheme, scan, end, lines):
    for number in range(2):
        save(tmp_path, compress(table(rows, end, number * rows)), f"{number}.csv")
    options = {"skip_footer": lines, "scan": scan, "min_after_dequeue": 9, "remainder": "keep", "batch_size": 500}
    ranks = [tfr.CSVDataset(f"{scheme}{tmp_path}", FEATURES, rank=rank, world_size=2, **options) for rank in range(2)]
    found = [columns(worker_iterator(one, worker, 2)).get("n", []) for one in ranks for worker in range(2)]
    assert sorted(itertools.chain(*found)) == list(range(2 * rows))


@sizes
@stored
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_footer_may_be_any_part_of_the_file(tmp_path, rows, compress, line_end):
    path = save(tmp_path, compress(table(rows).replace(b"\n", line_end)))
    for lines in rows - 2, rows, rows + 5:
        assert read(path, FEATURES, skip_footer=lines).get("n", []) == list(range(rows - lines))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_the_advice_for_one_file_says_what_it_does_to_the_others(tmp_path, delimiter):
    save(tmp_path, "name,n\na,1\nb,2\n".replace(",", delimiter), "a.csv")
    path = save(tmp_path, "name,n\nc,3\nTotal,3\n,\n".replace(",", delimiter), "b.csv")
    with pytest.raises(tfr.DataError, match=r"b\.csv: .*skip_footer=1.*every file. If only some .*read them apart"):
        tfr.CSVDataset(tmp_path)
    assert read(path, skip_footer=1) == {"name": ["c"], "n": [3]}


def test_a_footer_is_left_out_of_recoded_text_and_of_the_indexed_view(tmp_path):
    content = table(LARGE, "Total,7\n")
    view = tfr.CSVDataset(save(tmp_path, content), skip_footer=1).indexed()
    assert (len(view), view[-1]["n"]) == (LARGE, LARGE - 1)
    path = save(tmp_path, content.decode().encode("utf-16"))
    assert read(path, encoding="utf-16", skip_footer=1)["n"] == list(range(LARGE))


@sizes
@stored
def test_an_index_serves_only_its_own_skip_footer(run, tmp_path, rows, compress):  # noqa: F811
    path = save(tmp_path, compress(table(rows, "Total,7\n")))
    assert "skip_footer= is --skip-footer" in run("index", path).error
    for made in 0, 1:
        assert run("index", path, "--skip-footer", made).status == 0
        dataset = tfr.CSVDataset(path, FEATURES, skip_footer=made, scan=False)
        assert len(dataset) == len(list(dataset)) == rows + 1 - made
        for other in {0, 1, 2} - {made}:
            with pytest.warns(UserWarning, match="index is ignored.*footer"):
                assert len(tfr.CSVDataset(path, FEATURES, skip_footer=other)) == rows + 1 - other
        with pytest.raises(tfr.DataError, match="skip_footer=1"), warnings.catch_warnings(action="ignore"):
            tfr.CSVDataset(path, FEATURES)


def test_the_command_leaves_a_footer_out(run, tmp_path):  # noqa: F811
    path = save(tmp_path, "zip,n\n00501,1\n10001,2\nTotal,3\n")
    assert "--skip-footer" in run("convert", "csv", path, tmp_path / "out").error
    assert run("convert", "csv", path, tmp_path / "out", "--skip-footer", 1).status == 0
    assert columns(tfr.TFRecordDataset(tmp_path / "out", batch_size=9)) == {"zip": ["00501", "10001"], "n": [1, 2]}
    for command in "inspect", "verify":
        assert run(command, path, "--skip-footer", 1, "--json").json["records"] == 2
    assert json.loads(run("head", path, "--skip-footer", 0, "--json").out.splitlines()[-1])["zip"] == "Total"


@pytest.mark.parametrize("lines", [-1, True, 1.0])
def test_skip_footer_is_a_count(tmp_path, lines):
    with pytest.raises((ValueError, TypeError), match="skip_footer must be"):
        tfr.CSVDataset(save(tmp_path, table(1)), skip_footer=lines)
