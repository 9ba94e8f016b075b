"""Graphs as structure files: graph -> residue and atom rows -> gemmi structure -> text."""

import contextlib
import gzip
import os
import uuid
from pathlib import Path
from typing import Any

from graphrecord.convert.protein.writing import mmcif, pdb
from graphrecord.convert.protein.writing.coordinates import build_model
from graphrecord.errors import GraphRecordError, prefix_errors
from graphrecord.model.graph import Graph
from graphrecord.storage.locations import is_url, normalize_location, redact_path

_FORMAT_BY_EXTENSION = {".pdb": pdb, ".ent": pdb, ".cif": mmcif, ".mmcif": mmcif}


def write_structure(
    graph: Graph,
    path: str | os.PathLike[str],
    overwrite: bool = False,
    *,
    ca: Any = None,
    backbone: Any = None,
    atom37: Any = None,
    atom14: Any = None,
    atom_pos: Any = None,
    mask: Any = None,
    plddt: Any = None,
    partner_pos: Any = None,
    partner_plddt: Any = None,
) -> None:
    """Write a protein's residue graph or atom graph as a PDB or mmCIF file.

    The keywords take arrays, or tensors on any device. At most one of the first five replaces the
    stored coordinates. Below, N is the number of residues.

    Args:
        graph: A graph of the protein converter, perhaps transformed or from `Batch.unbatch`.
        path: A local path that ends in .pdb, .ent, .cif or .mmcif, optionally followed by .gz.
        overwrite: Whether to replace an existing file.
        ca: CA positions in angstroms, [N, 3].
        backbone: Positions of N, CA, C and optionally O, [N, 3, 3] or [N, 4, 3].
        atom37: Positions in AlphaFold's atom37 order, [N, 37, 3].
        atom14: Positions in AlphaFold's atom14 order, [N, 14, 3].
        atom_pos: A position for each stored atom, [atoms, 3].
        mask: Which atoms to write. It has the shape of the coordinates without their last axis.
        plddt: Confidence for the B-factor column, per residue or in the shape of `mask`.
        partner_pos: A position for each partner atom of a residue graph, [partners, 3].
        partner_plddt: Confidence for each of those atoms, [partners].
    """
    location = normalize_location(path)
    with prefix_errors(redact_path(location)):
        if is_url(location):
            raise GraphRecordError("write_structure takes a local path. Upload the file afterward.")
        output_path = Path(location)
        name = output_path.name.lower()
        extension = os.path.splitext(name.removesuffix(".gz"))[1]
        if extension not in _FORMAT_BY_EXTENSION:
            raise GraphRecordError(
                f"the extension must be one of {', '.join(_FORMAT_BY_EXTENSION)}, optionally "
                "followed by .gz."
            )
        if output_path.is_dir():
            raise GraphRecordError("is a directory; expected a file path.")
        if output_path.exists() and not overwrite:
            raise GraphRecordError("already exists. Pass overwrite=True to replace it.")
        if not isinstance(graph, Graph):
            raise GraphRecordError(
                f"graph is a {type(graph).__name__}, not a Graph. For a batch, write each graph "
                "of batch.unbatch()."
            )
        layouts = {"ca": ca, "backbone": backbone, "atom37": atom37, "atom14": atom14}
        coordinates = {k: v for k, v in (layouts | {"atom_pos": atom_pos}).items() if v is not None}
        model = build_model(graph, coordinates, mask, plddt, partner_pos, partner_plddt)
        data = _FORMAT_BY_EXTENSION[extension].format_model(model).encode()
    _replace_file(output_path, gzip.compress(data, 6, mtime=0) if name.endswith(".gz") else data)


def _replace_file(path: Path, data: bytes) -> None:
    """Write `path` whole or not at all. An fsync would take longer than formatting the text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise
