"""Formats: how each kind of file is split into records, and how records are decoded into columns.

A format is used twice on the way of a batch. Before the shuffle buffer, its *framer* finds where the records start and
end in a shard's bytes. After the buffer, its `decode` turns many records into one column for each feature. Opening
files, decompressing, counting, shuffling, resuming and skipping errors are the engine's work, for every format alike.

    base.py            `BaseFormat`, which every format extends
    text.py            lines of text: the smallest format, and the model for a new one
    fixed.py           binary records of one length
    tfrecord.py        TFRecord files. example.py decodes their payloads, and array_record.py reads ArrayRecord files.
    csv/               CSV files
    custom.py          `tfr.Format`, with which users read a format of theirs without changing this package
    statistics.py      statistics of records, from which specs are inferred
    inference.py       the specs that metadata gives for Examples

To add a built-in format, write one file here, after the model of text.py:

1. Subclass `Framer`, from reading/cursor.py. Set `start` to the size of a file's header, or to 0, and implement
   `split`. That is given some bytes of a shard, and writes a row into `table` for each whole record at their front:

       def split(self, data, table, final, check):  # for records that each follow one byte with their length
           count = used = 0
           while count < len(table) and used < len(data) and used + 1 + int(data[used]) <= len(data):
               length = int(data[used])
               table[count, [START, LENGTH, OFFSET]] = used + 1, length, used
               count, used = count + 1, used + 1 + length
           if final and len(data) and not count:
               raise Damage("the file is truncated. Restore it.")
           return count, used

   START and LENGTH, from records.py, say where the record's bytes are in `data`. OFFSET is where its framing begins.
   The bytes after `used` come again with more after them, unless `final` says that the shard ends there. Raise
   `Damage`, from storage/damage.py, only for the first record in `data`, so that good records before a bad one are
   returned first. Leave `Framer.framing` alone: it is for the formats that the C core can split by itself.
2. Subclass `BaseFormat`. Call `super().__init__(shards, Opener())`, set `features` to a dict of specs, and implement
   `framer` and `decode`, whose docstrings say what they must do.
3. Add a dataset class to pytorch/datasets.py, after the model of `FixedLengthDataset`, or of `TextLineDataset` if index
   files are to serve the format. Export it from the package's __init__.py.
4. Test it in tests/formats/.
"""
