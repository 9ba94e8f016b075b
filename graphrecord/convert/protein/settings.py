"""Definition and validation of the protein source's options."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import PurePath
from typing import Any

from graphrecord.convert.source import Option, get_file_extension, has_wildcard
from graphrecord.errors import GraphRecordError, validate_choice, validate_integer
from graphrecord.model.schema import Schema

_DEFAULT_NEIGHBOURS = 30
_NODE_CHOICES = ("residues", "atoms")
_KEEP_CHOICES = ("ligands", "ions", "nucleic", "water")
_LIGAND_EXTENSIONS = (".sdf", ".mol", ".mol2", ".pdb", ".pdbqt")
# The schema metadata key of each stored option. Data files contain the keys, so they never change.
_METADATA_KEY_BY_OPTION = {
    "nodes": "nodes",
    "all_atoms": "all_atoms",
    "hydrogens": "hydrogens",
    "neighbours": "neighbours",
    "radius": "radius",
    "sequence_neighbours": "sequence_neighbours",
    "chains": "chains",
    "per_chain": "per_chain",
    "per_model": "per_model",
    "assembly": "assembly",
    "keep": "keep",
    "ligand": "ligand",
    "pocket": "pocket",
}

OPTIONS = (
    Option("nodes", "what the nodes are (default: residues)", "residues", choices=_NODE_CHOICES),
    Option("all_atoms", "store all heavy atoms in addition to the residues", False),
    Option("hydrogens", "keep hydrogens too, wherever atoms are stored", False),
    Option("lean", "store no edges or features, which transforms can derive, and compress", False),
    Option(
        "neighbours",
        f"edges from the K nearest nodes (for residues, {_DEFAULT_NEIGHBOURS} if no edge option "
        "is given)",
        parse=int,
        metavar="K",
    ),
    Option("radius", "edges between nodes within R angstroms", parse=float, metavar="R"),
    Option(
        "sequence_neighbours",
        "edges between residues up to S steps apart along a chain",
        parse=int,
        metavar="S",
    ),
    Option("chains", "keep only these chains, such as A,B", repeated=True, metavar="NAMES"),
    Option("per_chain", "a graph for each chain", False),
    Option("per_model", "a graph for each model or frame, not only the first", False),
    Option("assembly", "build this biological assembly, such as 1", metavar="N"),
    Option("keep", f"keep any of {','.join(_KEEP_CHOICES)} too", repeated=True, metavar="KINDS"),
    Option(
        "ligand",
        "add the molecule of an SDF, MOL2, PDB or PDBQT file in each structure's directory, such "
        "as '{id}_ligand.sdf' or '*.sdf'",
        metavar="NAME",
    ),
    Option(
        "pocket", "keep only what is within R angstroms of the ligand", parse=float, metavar="R"
    ),
    Option("id_from_directory", "take each id from the file's directory, not from its name", False),
)


@dataclass(frozen=True)
class Settings:
    nodes: str
    all_atoms: bool
    hydrogens: bool
    lean: bool
    neighbours: int  # this and the next two are 0 when not in use
    radius: float
    sequence_neighbours: int
    chains: tuple[str, ...]  # empty for all
    per_chain: bool
    per_model: bool
    assembly: str  # this and the next three are empty or 0 when not in use
    keep: tuple[str, ...]
    ligand: str
    pocket: float
    id_from_directory: bool

    @property
    def has_partners(self) -> bool:
        return bool(self.keep or self.ligand)

    @property
    def stores_side_chains(self) -> bool:
        return self.all_atoms or self.nodes == "atoms"

    @property
    def needs_atoms(self) -> bool:
        return self.stores_side_chains or self.has_partners

    def get_ligand_file_name(self, graph_id: str) -> str:
        return self.ligand.replace("{id}", graph_id)

    def to_metadata(self) -> dict[str, str]:
        """Return the schema metadata.

        `lean` is omitted: once its derived fields are restored, a lean graph equals a default one.
        So is `id_from_directory`, which does not affect the schema.
        """
        points = ["pos"]
        if self.nodes == "residues":
            points += ["backbone:backbone_mask"]
            points += ["atom_pos"] * self.all_atoms + ["partner_pos"] * self.has_partners
        metadata = {"source": "protein"}
        for option, key in _METADATA_KEY_BY_OPTION.items():
            if value := getattr(self, option):
                text = ",".join(value) if isinstance(value, tuple) else str(value)
                metadata[key] = "true" if value is True else text
        return metadata | {"points": ",".join(points)}


def parse_settings(options: Mapping[str, Any]) -> Settings:
    values = {option.name: option.default for option in OPTIONS}
    for name in options:
        validate_choice("An option for proteins", name, values)
    values |= options
    validate_choice("nodes", values["nodes"], _NODE_CHOICES)
    for option in OPTIONS:
        if option.default is False:
            validate_choice(option.name, values[option.name], (False, True))
            values[option.name] = bool(values[option.name])
    edge_options = [values[name] for name in ("neighbours", "radius", "sequence_neighbours")]
    has_default_edges = values["nodes"] == "residues" and edge_options == [None] * 3
    if values["lean"] and not has_default_edges:
        raise GraphRecordError(
            "--lean stores residues without edges, so it takes no edge option and no --nodes "
            "atoms. Find edges while training with transforms.KNNGraph or RadiusGraph, and store "
            "atoms with --all-atoms."
        )
    if has_default_edges and not values["lean"]:
        values["neighbours"] = _DEFAULT_NEIGHBOURS
    for name in ("neighbours", "sequence_neighbours"):
        values[name] = 0 if values[name] is None else validate_integer(name, values[name])
    values |= {
        "radius": _parse_distance("radius", values["radius"]),
        "pocket": _parse_distance("pocket", values["pocket"]),
        "chains": _parse_names("chains", values["chains"], "A,B"),
        "keep": _parse_names("keep", values["keep"], "ligands,ions"),
        "assembly": _parse_assembly(values["assembly"]),
        "ligand": _parse_ligand(values["ligand"]),
    }
    for kind in values["keep"]:
        validate_choice("keep", kind, _KEEP_CHOICES)

    settings = Settings(**values)
    if settings.hydrogens and not settings.needs_atoms:
        raise GraphRecordError("--hydrogens needs --nodes atoms, --all-atoms, --keep or --ligand.")
    if settings.pocket and not (settings.ligand or "ligands" in settings.keep):
        raise GraphRecordError("--pocket needs a ligand: pass --ligand or --keep ligands.")
    if settings.nodes == "atoms" and settings.sequence_neighbours:
        raise GraphRecordError(
            "--sequence-neighbours connects residues and cannot be used with --nodes atoms. "
            "Remove it: atom graphs already have covalent bond edges."
        )
    return settings


def get_stored_options(schema: Schema) -> dict[str, Any] | None:
    """Return the options that produce graphs of `schema`, or None for a non-protein schema."""
    metadata = schema.metadata
    if metadata.get("source") != "protein":
        return None
    options = {
        option.name: True if option.default is False else option.parse(metadata[key])
        for option in OPTIONS
        if (key := _METADATA_KEY_BY_OPTION.get(option.name, "")) in metadata
    }
    if options.get("nodes") == "residues" and "edge" not in schema.sets:
        options |= {"neighbours": 0} if "x" in schema else {"lean": True}
    return options


def _parse_distance(option: str, value: Any) -> float:
    if value is None:
        return 0.0
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise GraphRecordError(f"{option} must be a positive number of angstroms, not {value!r}.")
    return float(value)


def _parse_assembly(value: Any) -> str:
    if value is None:
        return ""
    is_name = isinstance(value, str) and value.strip()
    return str(value if is_name else validate_integer("assembly", value, 1)).strip()


def _parse_ligand(value: Any) -> str:
    if value is None:
        return ""
    if (
        not isinstance(value, str | os.PathLike)
        or get_file_extension(PurePath(value)) not in _LIGAND_EXTENSIONS
    ):
        raise GraphRecordError(
            f"ligand must name an .sdf, .mol, .mol2, .pdb or .pdbqt file, such as "
            f"'{{id}}_ligand.sdf', not {value!r}."
        )
    if has_wildcard(os.path.dirname(value)):
        raise GraphRecordError(f"ligand takes wildcards only in the file name, not {value!r}.")
    return str(value)


def _parse_names(option: str, value: Any, example: str) -> tuple[str, ...]:
    if value is None:
        return ()
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    name_lists = list(value) if is_list else [value]
    if name_lists and all(isinstance(name_list, str) for name_list in name_lists):
        names = {name.strip() for name_list in name_lists for name in name_list.split(",")}
        if all(names):
            return tuple(sorted(names))
    raise GraphRecordError(f"{option} must be names such as {example!r}, not {value!r}.")
