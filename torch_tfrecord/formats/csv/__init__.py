"""CSV as people save it: finding each file's layout, choosing features, and decoding rows."""
