import gzip

import pytest

import torch_tfrecord as tfr
from tests.formats.csv.reading import save


def lines(path, **options):
    return [sample["line"] for sample in tfr.TextLineDataset(path, **options)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("skip", [0, 1, 2])
@pytest.mark.parametrize("content", ["a\nb\n", "a\r\n\r\n b \r\nc", "\n\n\n", 'é,"\n\0\u2028\x0b\x85\n日本', "a\nb"])
def test_lines_read_as_in_text_line_reader(tf, tmp_path, content, skip, compress):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        queue = tf.queue.FIFOQueue(1, tf.string, shapes=())
        session.run(queue.enqueue(save(tmp_path, content, "plain")))
        session.run(queue.close())
        line, expected = tf.compat.v1.TextLineReader(skip).read(queue).value, []
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                expected.append(session.run(line).decode())
    assert lines(save(tmp_path, compress(content.encode())), skip_header_lines=skip) == expected


def test_the_real_class_names(real_data):
    path = real_data / "cifar10" / "batches.meta.txt"
    assert lines(path) == path.read_text().splitlines()


def test_header_lines_are_per_file_and_may_be_all_there_is(tmp_path):
    for name, content in enumerate(["\ufeffh\nh\na\n", "", "h", "h\nh\n", "h\nh\nb"]):
        save(tmp_path, content, str(name))
    assert lines(tmp_path, skip_header_lines=2) == ["a", "b"]
    assert len(tfr.TextLineDataset(tmp_path, skip_header_lines=2)) == 2


def test_a_byte_order_mark_is_not_text(tmp_path):
    assert lines(save(tmp_path, "\ufeffa\n\ufeffb")) == ["a", "\ufeffb"]


@pytest.mark.parametrize("start", ["x^", "80", "hb", "HK", "(S"])
def test_text_that_starts_like_zlib_is_text(tmp_path, start):
    expected = [f"{start} line {number}" for number in range(1000)]
    assert lines(save(tmp_path, "\n".join(expected))) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    path = save(tmp_path, "head\nZoë\r\nend".encode(encoding))
    with pytest.raises(tfr.DataError, match=r"data.csv.*encoding="):
        lines(path)
    assert lines(path, encoding=encoding, skip_header_lines=1) == ["Zoë", "end"]


def test_utf16_is_refused_even_when_skipping(tmp_path):
    with pytest.raises(tfr.DataError, match="encoding="):
        lines(save(tmp_path, "one\ntwo\nthree\n".encode("utf-16-le")), on_error="skip")


@pytest.mark.parametrize(
    ("bad", "message"), [(b"\xff", "encoding="), (b"x" * 300_000, "max_record_bytes=50")], ids=["bytes", "long"]
)
def test_a_bad_line_is_reported_or_skipped(tmp_path, bad, message):
    path = save(tmp_path, b"a\nb\n" + bad + b"\nc\n")
    with pytest.raises(tfr.DataError, match=rf"data.csv, record 2 \(byte 4\): .*{message}"):
        lines(path, max_record_bytes=50)
    dataset = tfr.TextLineDataset(path, max_record_bytes=50, on_error="skip")
    with pytest.warns(UserWarning, match=message):
        assert [sample["line"] for sample in dataset] == ["a", "b", "c"]
    assert dataset.skipped == 1
