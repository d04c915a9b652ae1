import csv
import io

import numpy as np
import pytest
from PIL import Image

import torch_tfrecord as tfr
from tests.support import encode, write_numbered

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (9, 9, 9)]


def pasted(text):
    scope = {"tfr": tfr}
    exec(text[text.index("\nfeatures = {") :], scope)
    return scope["features"]


def write(path, samples):
    with tfr.TFRecordWriter(path) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def encoded(colour, format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (12, 10), colour).save(file, format)
    return file.getvalue()


def by_name(report):
    return {feature["name"]: feature for feature in report["features"]}


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_shards_records_sizes_and_compression(run, tmp_path, compression):
    report = run("inspect", write_numbered(tmp_path, [3, 0, 8], compression=compression), "--json").json
    assert report["records"] == 11
    assert [(shard["records"], shard["bytes"], shard["compression"]) for shard in report["shards"]] == [
        (count, path.stat().st_size, compression or "none")
        for count, path in zip([3, 0, 8], sorted(tmp_path.iterdir()), strict=True)
    ]
    assert by_name(report)["pad"]["bytes"] == [0, 6]


def test_types_lengths_and_share_missing(run, tmp_path):
    samples = [{"id": n, "boxes": [0.5] * n, "note": "x" if n == 1 else None} for n in range(4)]
    path = write(tmp_path / "a", samples)
    found = {n: (f["type"], f["values"], f["missing"]) for n, f in by_name(run("inspect", path, "--json").json).items()}
    assert found == {"id": ("int64", [1, 1], 0), "boxes": ("float32", [1, 3], 0.25), "note": ("bytes", [1, 1], 0.75)}
    assert ["boxes", "float32", "1", "to", "3", "25.0%", "0.5", "0.5"] in map(
        str.split, run("inspect", path).out.splitlines()
    )


@pytest.mark.parametrize("name", ["tfrecord/tfx-taxi/data_tfrecord-00000-of-00012.gz", "csv/mtcars.csv"])
def test_ranges_means_and_commonest_values_are_those_of_statistics(run, real_data, name):
    expected = (tfr.CSVDataset if name.endswith("csv") else tfr.TFRecordDataset)(real_data / name).statistics()
    for key, found in by_name(run("inspect", real_data / name, "--json").json).items():
        assert [found["min"], found["max"], found["mean"]] == [expected[key].min, expected[key].max, expected[key].mean]
        top = [[value.decode() if isinstance(value, bytes) else value, count] for value, count in expected[key].top]
        assert found["top"] == top[:10]


def test_values_stay_text_and_json_has_no_infinity(run, tmp_path):
    path = write(tmp_path / "a", [{"word": "\x1b[2J", "blob": b"\xff\0", "x": float("inf"), "n": n} for n in (1, 1, 4)])
    found = by_name(run("inspect", path, "--json").json)
    assert (found["blob"]["top"], found["x"]["max"], found["word"]["top"]) == ([], None, [["\x1b[2J", 3]])
    lines = run("inspect", path).out.splitlines()
    assert all(map(str.isprintable, lines)) and [
        "n",
        "int64",
        "1",
        "0%",
        "1",
        "to",
        "4",
        "2",
        "1",
        "(2),",
        "4",
        "(1)",
    ] in map(str.split, lines)


def test_names_stay_text_in_the_table_and_in_the_code(run, tmp_path):
    names = ['a": exit(), "b', "line\nbreak", "\x1b[2J", "back\\slash", "Raw(x)", "猫\u202e\U000e0001"]
    path = write(tmp_path / "a", [dict.fromkeys(names, 1)])
    out = run("inspect", path).out
    assert all(line.isprintable() for line in out.split("\n"))
    assert pasted(out) == dict.fromkeys(names, "int64")


def test_the_code_has_the_features_of_the_index(run, tmp_path):
    features = {
        "x": tfr.Raw("float16", ("Raw(n)", 2)),
        "Raw(n)": tfr.Fixed("int64"),
        "tag": tfr.Fixed("bytes", default=b"Fixed('"),
        "steps": tfr.Sequence(tfr.VarLen("int32", pad=-1)),
    }
    sample = {"x": np.ones((3, 2), "float16"), "Raw(n)": 3, "steps": [[1], [2, 3]]}
    tfr.write_shards(tmp_path / "a", [sample], features=features)
    assert tfr.TFRecordDataset(tmp_path, pasted(run("inspect", tmp_path).out)).features == features


def test_the_code_runs_where_only_the_index_can_give_a_shape(run, tmp_path):
    tfr.write_shards(tmp_path / "a", [{"id": n, "x": np.ones((2, n), "float32")} for n in (1, 2)])
    assert pasted(run("inspect", tmp_path).out) == {"id": "int64"}


def test_images_are_offered_only_where_every_value_is_one(run, tmp_path):
    samples = [{"a": encoded("red"), "b": encoded("red")}, {"a": encoded("red", "JPEG"), "b": b"GIF89a"}]
    assert pasted(run("inspect", write(tmp_path / "a", samples)).out) == {"a": tfr.Image(), "b": "bytes"}


def test_pixels_are_offered_only_where_every_size_fits(run, tmp_path):
    samples = [{"height": n, "width": 5, "depth": 3, "fits": bytes(15 * n), "other": bytes(30)} for n in (2, 3)]
    features = pasted(run("inspect", write(tmp_path / "a", samples)).out)
    assert (features["fits"], features["other"]) == (tfr.Raw("uint8", ("height", "width", "depth")), "bytes")


IMAGE_ENCODINGS = {
    "encoded": lambda colour: {"image": encoded(colour)},
    "listed": lambda colour: {"image": [encoded(colour), encoded("white")]},
    "sized": lambda colour: {"image": bytes(colour) * 30, "height": 5, "width": 6},
    "planes": lambda colour: {"image": np.full((8, 8, 3), colour, np.uint8).transpose(2, 0, 1)},
    "uneven": lambda colour: {"image": np.full((8, 8 + colour[0] // 50, 3), colour, np.uint8)},
}


@pytest.mark.parametrize("encoding", IMAGE_ENCODINGS)
def test_the_sheet_shows_the_first_images_in_order(run, tmp_path, encoding):
    samples = [IMAGE_ENCODINGS[encoding](colour) | {"label": 1} for colour in COLOURS]
    if encoding in ("planes", "uneven"):
        tfr.write_shards(tmp_path / "data" / "a", samples)
    else:
        write(tmp_path / "data" / "a", samples)
    assert run("inspect", tmp_path / "data", "--images", tmp_path / "sheet.png", "--json").json["sheet"]["images"] == 4
    with Image.open(tmp_path / "sheet.png") as sheet:
        centres = [(sheet.width * x // 4, sheet.height * y // 4) for y in (1, 3) for x in (1, 3)]
        assert [sheet.getpixel(centre) for centre in centres] == COLOURS


def test_a_sheet_of_no_images_is_an_error(run, tmp_path):
    assert "no images" in run("inspect", write_numbered(tmp_path, [3]), "--images", tmp_path / "sheet.png").error
    assert not (tmp_path / "sheet.png").exists()


def test_large_data_is_sampled_and_says_so(run, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 0)
    for shard in range(20):
        write(tmp_path / f"{shard:02}", [{"id": shard, "rare": 1 if shard == 1 else None}])
    out = run("inspect", tmp_path).out
    assert "8 records, a sample" in out and "and 12 more" in out and "rare" not in out
    assert by_name(run("inspect", tmp_path, "--all", "--json").json)["rare"]["missing"] == 0.95


def test_damage_is_warned_of(run, tmp_path):
    (tmp_path / "a").write_bytes(encode("tfrecord", range(5))[:-2])
    result = run("inspect", tmp_path, "--json")
    assert (result.status, result.json["examined"], result.json["bad"]) == (0, 4, 1)
    assert "record 4" in result.err


def test_a_feature_of_two_types_is_warned_of(run, tmp_path):
    result = run("inspect", write(tmp_path / "a", [{"x": 1}, {"x": 2}, {"x": 0.5}]))
    assert result.status == 0
    assert 'feature "x"' in result.err and "record 2" in result.err


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.csv", b"n,m\nx,1\ny,2\n", "--dtype n=int64"),
        ("a.csv", b"n,m\n1,2,3,4\n5,6,7,8\n", ""),
        ("a", b"\xff\n", "--format text"),
    ],
)
def test_a_file_whose_rows_are_all_bad_is_an_error(run, tmp_path, name, text, flags):
    (tmp_path / name).write_bytes(text)
    result = run("inspect", tmp_path / name, *flags.split())
    assert name in result.error and not result.out


@pytest.mark.parametrize(
    ("case", "spec"),
    [
        ("records/serialize_tensor", tfr.Serialized("float32")),
        ("records/serialize_tensor_flat", tfr.Serialized("float32")),
        ("images/palette_mask", tfr.Mask()),
        ("images/png16", tfr.Mask("uint16")),
        ("images/gif", tfr.Image()),
        ("images/webp", tfr.Image()),
    ],
)
def test_the_spec_that_keeps_the_values_is_offered(run, real_data, case, spec):
    assert spec in pasted(run("inspect", real_data / "cases" / f"{case}.tfrecord").out).values()


@pytest.mark.parametrize("name", ["elwc", "scenario_like"])
def test_other_messages_get_no_features(run, real_data, name):
    result = run("inspect", real_data / "cases" / "records" / f"{name}.tfrecord", "--json")
    assert (result.json["format"], result.json["code"], result.json["examined"]) == (
        "TFRecord, other payloads",
        None,
        1,
    )
    assert "not an Example" in result.err


def test_masks_are_offered_only_where_every_value_has_one_channel_and_are_drawn_in_colour(run, tmp_path):
    palette, grey = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (4, 4), "red").convert("P").save(palette, "PNG")
    Image.new("L", (4, 4), 1).save(grey, "PNG")
    first = {"a": palette.getvalue(), "b": palette.getvalue(), "c": grey.getvalue()}
    path = write(tmp_path / "a", [first, first | {"a": grey.getvalue(), "b": encoded("red")}])
    assert pasted(run("inspect", path).out) == {"a": tfr.Mask(), "b": tfr.Image(), "c": tfr.Image()}
    assert run("inspect", path, "--images", tmp_path / "sheet.png", "--json").json["sheet"]["images"] == 6
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((64, 64)) == (255, 0, 0)


def test_no_records(run, tmp_path):
    report = run("inspect", write_numbered(tmp_path, [0, 0]), "--json").json
    assert (report["records"], report["features"], report["code"]) == (0, [], None)
    assert run("inspect", tmp_path).status == 0


def test_csv_columns(run, tmp_path):
    (tmp_path / "a.csv").write_text("n;size;town;zip\n1;1,5;Ulm;01234\n2;;;99999\n3;2,5;Bonn;11111\n4;NA;Kiel;22222\n")
    report = run("inspect", tmp_path, "--dtype", "zip=str", "--json").json
    found = [(feature["name"], feature["type"], feature["missing"]) for feature in report["features"]]
    assert found == [("n", "int64", 0), ("size", "float32", 0.5), ("town", "str", 0.25), ("zip", "str", 0)]
    assert next(iter(tfr.CSVDataset(tmp_path, pasted("\n" + report["code"]))))["zip"] == "01234"


@pytest.mark.parametrize(
    ("format", "flags"), [("text", "--format text"), ("fixed", "--record-bytes 8 --header-bytes 4")]
)
def test_lines_and_fixed_length_records(run, tmp_path, format, flags):
    assert (
        run("inspect", write_numbered(tmp_path, [3, 4], format, "gzip"), *flags.split(), "--json").json["records"] == 7
    )


def test_every_real_tfrecord_file(run, real_data):
    with open(real_data / "MANIFEST.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = [row for row in rows if row["path"].startswith("tf") and row["record count"].isdigit()]
    assert len(rows) > 25
    for row in rows:
        path, count = real_data / row["path"], int(row["record count"])
        report = run("inspect", path, "--json").json
        assert (report["records"], report["shards"][0]["compression"]) == (count, row["compression"]), path
        assert run("verify", path, "--json").json["records"] == count, path
        assert len(run("head", path, "-n", 1, "--json").out.splitlines()) == min(count, 1), path
        assert run("head", path).status == 0, path
        assert bool(report["code"]) == (count > 0 and row["record kind"] in ("Example", "SequenceExample")), path
        if report["code"]:
            assert next(iter(tfr.TFRecordDataset(path, pasted("\n" + report["code"])))), path


@pytest.mark.parametrize(
    ("files", "images"), [("tfds/bridge_dataset/1.0.0 --split train", 64), ("tfrecord/roboflow-chess", 29)]
)
def test_sheets_of_real_images(run, real_data, tmp_path, files, images):
    folder, *flags = files.split()
    report = run("inspect", real_data / folder, *flags, "--images", tmp_path / "sheet.png", "--json").json
    assert report["sheet"]["images"] == images
