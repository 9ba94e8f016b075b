"""Transforms that add the per-residue arrays of all-atom models, by AlphaFold's conventions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from graphrecord.errors import GraphRecordError
from graphrecord.model import derivations
from graphrecord.model.arrays import Array
from graphrecord.model.derivations import FieldGroup
from graphrecord.model.roles import add_role, find_atom_fields
from graphrecord.model.schema import Schema
from graphrecord.transforms import derived
from graphrecord.transforms.base import Transform
from graphrecord.transforms.workspace import Workspace


class _ResidueArrayTransform(Transform):
    group: ClassVar[FieldGroup]

    @property
    def output_fields(self) -> tuple[str, ...]:
        return self.group.names

    def get_input_fields(self, schema: Schema) -> Iterable[str]:
        return self.group.get_sources(schema)

    def apply(self, workspace: Workspace, keys: Array) -> None:
        schema = workspace.schema
        if not (sources := self.group.get_sources(schema)):
            raise GraphRecordError(
                f"{self!r} needs the converter's fields 'residue_type', 'atom_type', 'atom_pos' "
                "and 'atom_residue' ('pos' and 'residue' in an atom graph), or 'backbone' and "
                f"'backbone_mask' if no atoms are stored. These graphs have {list(schema)}."
            )
        atoms = find_atom_fields(schema)
        residue_set = schema[atoms.residue].into[0] if atoms else "node"
        for spec in self.group.specs:
            unit = schema[sources[0]].unit if spec.unit == derivations.LENGTH_UNIT else spec.unit
            spec = spec._replace(dims=(residue_set, *spec.dims), unit=unit)
            derived.add_derived_field(workspace, spec)
        for role, entry in self.group.roles.items():
            workspace.set_metadata(add_role(workspace.schema.metadata, role, [entry]))


@dataclass(frozen=True)
class Atom37(_ResidueArrayTransform):
    """Add `atom37_pos` [N, 37, 3] and `atom37_mask`, with one column for each atom name."""

    stream_name = "Atom37"
    checkpoint_format = "Atom37()"
    group = derivations.ATOM37_FIELDS


@dataclass(frozen=True)
class Atom14(_ResidueArrayTransform):
    """Add `atom14_pos` [N, 14, 3] and `atom14_mask`: N, CA, C, O, and then the side chain."""

    stream_name = "Atom14"
    checkpoint_format = "Atom14()"
    group = derivations.ATOM14_FIELDS


@dataclass(frozen=True)
class BackboneFrames(_ResidueArrayTransform):
    """Add `frame_rotation` [N, 3, 3], `frame_translation` [N, 3] and `frame_mask`.

    The origin is CA, C is on the positive x axis, and N is in the xy plane with positive y. The
    basis vectors are the columns, so `frame_rotation @ local + frame_translation` is global.
    """

    stream_name = "BackboneFrames"
    checkpoint_format = "BackboneFrames()"
    group = derivations.FRAME_FIELDS


@dataclass(frozen=True)
class ChiAngles(_ResidueArrayTransform):
    """Add the side-chain dihedral angles `chi` [N, 4], in radians, and `chi_mask`."""

    stream_name = "ChiAngles"
    checkpoint_format = "ChiAngles()"
    group = derivations.CHI_FIELDS
