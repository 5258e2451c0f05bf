"""hipDNN's binary and JSON formats.

Both are read into records, and written from them, by the description in `tables`. `records` turns a record
into a graph and back, and `files` adds the constants and the file system.
"""

from hipgraph.formats.files import read_bytes, read_file, save, to_binary, to_json

__all__ = ["read_bytes", "read_file", "save", "to_binary", "to_json"]
