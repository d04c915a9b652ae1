# TEMPORARY: moved to torch_tfrecord.formats.csv
from torch_tfrecord.formats.csv import CsvFormat as CsvFormat
