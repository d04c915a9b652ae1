"""Words in CSV columns as ids, and columns that are picked by name."""

import random

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import dtypes, read, save


def test_a_criteo_style_file_reads_as_in_tensorflow(tf, tmp_path):
    rng, counts, sites = random.Random(0), ["i1", "i2", "i3"], ["c1", "c2", "c3", "c4"]

    def row():
        cells = [str(rng.randint(-2, 10 ** rng.randrange(10))) for _ in counts]
        cells += [f"{rng.getrandbits(32):08x}" for _ in sites]
        return "\t".join([str(rng.randrange(2)), *(rng.choice((cell, cell, "")) for cell in cells)])

    lines = [row() for _ in range(500)]
    features = {
        "label": "int64",
        "counts": tfr.Stack(counts, "float32", default=-1),
        "sites": tfr.Stack(sites, tfr.Hashed(1000)),
        "c2": tfr.Hashed(2**40),
    }
    found = read(save(tmp_path, "\n".join(lines)), features, names=["label", *counts, *sites])
    label, *cells = tf.io.decode_csv(lines, [[0]] + [[-1.0]] * 3 + [[""]] * 4, "\t")
    assert found == {
        "label": label.numpy().tolist(),
        "counts": tf.stack(cells[:3], 1).numpy().tolist(),
        "sites": tf.strings.to_hash_bucket_fast(tf.stack(cells[3:], 1), 1000).numpy().tolist(),
        "c2": tf.strings.to_hash_bucket_fast(cells[4], 2**40).numpy().tolist(),
    }


def test_a_lookup_sees_a_cells_value_and_an_empty_cell_as_the_empty_word(tmp_path):
    path, words = save(tmp_path, 'a,b\n cat ,"a ""b"""\n,dog\n,\n007,cat\n'), ["cat", 'a "b"', "", "007"]
    features = {"a": tfr.Lookup(words), "both": tfr.Stack(["a", "b"], tfr.Lookup(words, unknown=-1))}
    assert read(path, features) == {"a": [0, 2, 2, 3], "both": [[0, 1], [2, -1], [2, 2], [3, 0]]}


def test_a_word_that_is_not_in_the_vocabulary_is_reported_with_its_place(tmp_path):
    path, pets = save(tmp_path, "n,pet\n1,cat\n2,\n3,dog\n"), tfr.Lookup(["fish", "cat"])
    with pytest.raises(tfr.FeatureError, match=r'line 3, column 2 \("pet"\): .*not in the vocabulary'):
        read(path, {"pet": pets})
    with pytest.raises(tfr.FeatureError, match=r'line 4, column 2 \("pet"\): .*dog.*unknown='):
        read(path, {"n": "int64", "pet": tfr.Fixed(pets, default="fish")})
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(path, {"pet": tfr.Fixed(pets, default="fish")}, on_error="skip") == {"pet": [1, 0]}


def test_two_features_of_one_column_keep_their_own_defaults(tmp_path):
    features = {"a": tfr.Fixed("int64", default=7), "both": tfr.Stack(["a", "b"], "int64", default=9)}
    assert read(save(tmp_path, "a,b\n1,2\n,3\n"), features) == {"a": [1, 7], "both": [[1, 2], [9, 3]]}


def test_a_list_picks_columns_and_infers_only_those(tmp_path, recwarn):
    save(tmp_path, "zip,Size,name,spoiled\n00501,1.5,ann,1\n01010,2,bob,#DIV/0!\n", "1.csv")
    save(tmp_path, "name,size,more\ncyd,3,x\n", "2.csv")
    assert list(read(tmp_path, ["name", "size"]).items()) == [("name", ["ann", "bob", "cyd"]), ("size", [1.5, 2, 3])]
    assert not recwarn
    with pytest.raises(tfr.FeatureError, match=r'"age": no column has that name.*"zip"'):
        read(tmp_path, ["name", "age"])


def test_a_list_picks_from_a_file_with_no_header(tmp_path):
    path = save(tmp_path, "5,a,1.5\n6,a,2\n")
    assert dtypes(path, features=["column_2", "column_0"]) == {"column_2": "float32", "column_0": "int64"}
    assert read(path, ["z"], names=["x", "y", "z"]) == {"z": [1.5, 2]}
