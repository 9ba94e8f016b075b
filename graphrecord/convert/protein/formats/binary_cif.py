"""Decodes BinaryCIF into mmCIF blocks, so that both formats follow the same rules."""

import io
from collections.abc import Collection, Iterator
from typing import Any

import gemmi
import numpy as np

from graphrecord.errors import GraphRecordError, import_extra
from graphrecord.system.limits import require_memory

_WORKING_BYTES_PER_VALUE = 150


def read_blocks(data: bytes, categories: Collection[str]) -> Iterator[gemmi.cif.Block]:
    """Decode only `categories`, whose names must be in lower case."""
    pdbx = import_extra("biotite.structure.io.pdbx", "bcif")
    try:
        for block in pdbx.BinaryCIFFile.read(io.BytesIO(data)).values():
            yield _decode_block(block, categories)
    except (GraphRecordError, MemoryError):
        raise
    except Exception as error:  # Biotite and msgpack have no common exception for a corrupt file.
        raise ValueError(str(error) or type(error).__name__) from error


def _decode_block(binary_block: Any, categories: Collection[str]) -> gemmi.cif.Block:
    block = gemmi.cif.Block("structure")
    for name in binary_block:
        if name.lower() in categories:
            category = binary_block[name]
            nbytes = category.row_count * len(category) * _WORKING_BYTES_PER_VALUE
            description = f"A table of {category.row_count:,} rows"
            require_memory(nbytes, description, "Remove the file from the inputs.")
            block.set_mmcif_category(
                f"_{name}.", {tag: _decode_column(category[tag]) for tag in category}
            )
    return block


def _decode_column(column: Any) -> list[str | None]:
    strings = column.data.array.astype(str)
    is_null = np.isin(strings, ("", ".", "?"))
    if column.mask is not None:
        is_null |= column.mask.array != 0
    values = strings.astype(object)
    values[is_null] = None
    return list(values)
