"""CSV as people save it, with any delimiter, titles, footers and decimal commas.

Where a file could be read in two ways, an error names the option that decides. A *field* is a place in a row, counted
from 0, and a *cell* is the text in one field of one row.

    format.py      `CsvFormat`, which ties the other files together
    dialect.py     the user's options, and how a file spells its cells and numbers
    sniffing.py    reading the first rows of a file, and finding its delimiter
    header.py      deciding whether one of those rows is a header
    columns.py     naming the columns, matching features to them, and inferring their types
    framing.py     finding rows in a file's bytes, and leaving out its footer
    decoding.py    turning rows into columns, and explaining bad cells
"""
