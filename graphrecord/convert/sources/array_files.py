"""The named arrays of a .npz file, a .npy file or a directory of .npy files."""

import errno
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphrecord.errors import GraphRecordError
from graphrecord.storage.entries import Entry

DEFAULT_ARRAY_NAME = "array"
_CSR_PARTS = ("data", "indices", "indptr", "shape")


def list_npy_files[AnyPath: (Path, Entry)](directory: AnyPath) -> list[AnyPath]:
    return sorted(p for p in directory.iterdir() if p.suffix.lower() == ".npy" and p.name[0] != ".")


class _ObjectArrayError(Exception):
    """Loading the array would unpickle it."""


def _open_array(path: Path, member: str | None) -> IO[bytes]:
    return zipfile.ZipFile(path).open(member) if member else path.open("rb")


def _read_dtype(path: Path, member: str | None) -> np.dtype[Any]:
    with _open_array(path, member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)[2]
        return np.lib.format.read_array_header_2_0(file)[2]


class LazyArrays:
    """Loads arrays lazily by name. The four arrays of a CSR matrix are exposed as one."""

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._locations: dict[str, tuple[Path, str | None]]
        if path.is_dir():
            self._locations = {file.stem: (file, None) for file in list_npy_files(path)}
        elif path.suffix.lower() == ".npy":
            self._locations = {DEFAULT_ARRAY_NAME: (path, None)}
        else:
            with self._translate_read_errors("it"), zipfile.ZipFile(path) as archive:
                self._locations = {n.removesuffix(".npy"): (path, n) for n in archive.namelist()}
        self._matrix_prefixes: dict[str, str] = {}
        self.names = list(self._locations)
        for prefix in [
            name.removesuffix("indptr") for name in self.names if name.endswith("indptr")
        ]:
            parts = {prefix + part for part in _CSR_PARTS}
            if parts <= self._locations.keys():
                name = prefix.rstrip("_.") or DEFAULT_ARRAY_NAME  # SciPy's save_npz uses no prefix.
                self._matrix_prefixes[name] = prefix
                parts |= {f"{prefix}format", f"{prefix}_is_array"}
                self.names = [
                    *[array_name for array_name in self.names if array_name not in parts],
                    name,
                ]

    @property
    def is_mapped(self) -> bool:
        """Whether the arrays are memory-mapped, so that slices can be read separately."""
        return not self._allow_pickle and all(not member for _, member in self._locations.values())

    def has_matrix(self, *names: str) -> bool:
        return any(name in self._matrix_prefixes for name in names)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise GraphRecordError(f"it has no array {name!r}. Its arrays are {self.names}.")
        with self._translate_read_errors(f"array {name!r}"):
            return (
                self._load_matrix(self._matrix_prefixes[name])
                if name in self._matrix_prefixes
                else self._load_array(name)
            )

    def _load_array(self, name: str) -> Any:
        path, member = self._locations[name]
        try:
            if not member and not self._allow_pickle:
                return np.asarray(np.lib.format.open_memmap(path, "r"))
            with _open_array(path, member) as file:
                return np.lib.format.read_array(file, allow_pickle=self._allow_pickle)
        except ValueError:
            if not self._allow_pickle and _read_dtype(path, member).hasobject:
                raise _ObjectArrayError from None
            raise

    def _load_matrix(self, prefix: str) -> Any:
        from scipy import sparse

        sparse_format = (
            self._load_array(f"{prefix}format").item()
            if f"{prefix}format" in self._locations
            else "csr"
        )
        matrix_type = sparse.csc_array if sparse_format in ("csc", b"csc") else sparse.csr_array
        data, indices, indptr, shape = (self._load_array(prefix + part) for part in _CSR_PARTS)
        matrix = matrix_type((data, indices, indptr), shape=tuple(shape.tolist()), copy=True)
        matrix.check_format()
        return matrix

    @contextmanager
    def _translate_read_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except _ObjectArrayError:
            raise GraphRecordError(
                f"{subject} contains pickled objects, which can run arbitrary code. Skip it "
                "with --ignore-array or, if you trust the file, pass --unpickle-arrays."
            ) from None
        except (
            ValueError,
            TypeError,
            OSError,
            EOFError,
            MemoryError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            # An invalid offset in a zip file raises EINVAL. Any other errno is a storage failure.
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise GraphRecordError(f"{subject} cannot be read as NumPy data ({error}).") from None
