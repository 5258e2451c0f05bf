"""Tensors in .npy, .npz and raw files. Nothing is unpickled, and nothing is cast."""

import io
import math
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hipgraph.cli.files import reported
from hipgraph.errors import FormatError
from hipgraph.plugin import HOST, SMALL_TYPES, TensorInfo, raw_bytes

Array = NDArray[Any]

_HEADER_BYTES = 10_000  # of an array, as in NumPy
_ARCHIVE_SLACK = 4 * 2**20  # beyond twice the size of its arrays


class Tensors:
    """A plan's inputs or its outputs, which files and options call by name or uid."""

    def __init__(self, role: str, tensors: Sequence[TensorInfo]) -> None:
        self._role = role
        self.by_uid = {tensor.uid: tensor for tensor in tensors if tensor.uid is not None}
        self._by_key: dict[str, list[int]] = {}
        for uid, tensor in self.by_uid.items():
            self._by_key.setdefault(tensor.name, []).append(uid)
        self._by_key |= {str(uid): [uid] for uid in self.by_uid}  # a uid wins, so that every tensor has a key

    def read_files(self, pairs: Iterable[tuple[str, str]]) -> dict[int, Array]:
        """The arrays of KEY=FILE options."""
        arrays: dict[int, Array] = {}
        for key, path in pairs:
            uid = self._find(key, arrays)
            with reported("read", path), open(path, "rb") as file:
                is_npy = path.endswith(".npy") or file.peek().startswith(npy.MAGIC_PREFIX)
                arrays[uid] = (_read_npy if is_npy else _read_raw)(file, self.by_uid[uid])
        return arrays

    def read_archive(self, path: str) -> dict[int, Array]:
        arrays: dict[int, Array] = {}
        with reported("read", path):
            # zipfile reads the whole list of members at once.
            sizes = (math.prod(tensor.dim) * tensor.data_type.itemsize + 1024 for tensor in self.by_uid.values())
            if (size := os.path.getsize(path)) > (most := 2 * sum(sizes) + _ARCHIVE_SLACK):
                raise FormatError(f"it has {size:,} bytes, and the limit for the graph's {self._role} is {most:,}")
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    uid = self._find(member.filename.removesuffix(".npy"), arrays)
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        # zipfile sets no bound on what its other codecs expand to.
                        raise FormatError(f"{member.filename!r} is not compressed as NumPy does it, with deflate")
                    with archive.open(member) as file:
                        arrays[uid] = _read_npy(file, self.by_uid[uid])
        return arrays

    def write_archive(self, arrays: Mapping[int, Array], target: IO[bytes]) -> None:
        with zipfile.ZipFile(target, "w") as archive:
            for uid in self.by_uid:
                array = arrays[uid]
                with archive.open(f"{self._key(uid)}.npy", "w", force_zip64=True) as file:
                    # The format cannot name the types of ml_dtypes, so they go as plain bytes of their width.
                    is_named = array.dtype.type.__module__ == "numpy"
                    npy.write_array(file, array if is_named else array.view(f"V{array.itemsize}"), allow_pickle=False)

    def _find(self, key: str, taken: Mapping[int, Array]) -> int:
        uids = self._by_key.get(key)
        if not uids:
            known = ", ".join(map(str, self.by_uid.values())) or "it has none"
            raise FormatError(f"{key!r} is not among the graph's {self._role}: {known}")
        if len(uids) > 1:
            raise FormatError(f"the name {key!r} is ambiguous: use one of the uids {', '.join(map(str, uids))}")
        if uids[0] in taken:
            raise FormatError(f"tensor {self.by_uid[uids[0]]} is given twice")
        return uids[0]

    def _key(self, uid: int) -> str:
        """The name, unless it is shared or could lead out of the folder that the archive is unpacked in."""
        name = self.by_uid[uid].name
        is_safe = name.isprintable() and 0 < len(name) < 200 and not re.search(r"^/|^.:|\\|\.\.", name)
        return name if is_safe and self._by_key[name] == [uid] else str(uid)


def _read_raw(file: IO[bytes], tensor: TensorInfo) -> Array:
    """The tensor's memory from its lowest address to its highest."""
    data = file.read(tensor.nbytes + 1)
    if len(data) != tensor.nbytes:
        size = max(os.fstat(file.fileno()).st_size, len(data))
        form = f"{tensor.data_type} {tensor.dim} with strides {tensor.stride}"
        raise FormatError(f"a raw dump of {tensor}, {form}, has {tensor.nbytes:,} bytes, but this has {size:,}")
    array = HOST.empty(tensor)
    raw_bytes(array)[...] = np.frombuffer(data, np.uint8)
    return array


def _read_npy(file: IO[bytes], tensor: TensorInfo) -> Array:
    """The stored values, in the tensor's layout. The header is judged before anything is allocated."""
    is_first = npy.read_magic(file) == (1, 0)
    prefix = file.read(2 if is_first else 4)
    if (length := int.from_bytes(prefix, "little")) > _HEADER_BYTES:  # NumPy would read it all before refusing
        raise FormatError(f"its header has {length:,} bytes, and the limit is {_HEADER_BYTES:,}")
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(io.BytesIO(prefix + file.read(length)))
    wanted = tensor.data_type.numpy
    is_carrier = dtype == np.uint8 and tensor.data_type in SMALL_TYPES
    if is_carrier or (dtype == np.dtype(f"V{wanted.itemsize}") and wanted.type.__module__ != "numpy"):
        dtype = wanted
    if tensor.is_runtime_scalar and shape == ():
        shape = tensor.dim
    if dtype.name != wanted.name or shape != tensor.dim:
        raise FormatError(f"tensor {tensor} is {wanted} {tensor.dim}, but the file holds {dtype} {shape}")
    array = HOST.empty(tensor)
    if len(data := file.read(array.nbytes)) < array.nbytes:
        raise FormatError(f"the values of {tensor} are cut short")
    values = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").astype(wanted, copy=False)
    array[...] = values
    if array.tobytes() != values.tobytes():
        raise FormatError(f"the strides {tensor.stride} of {tensor} put elements that differ at one address")
    return array
