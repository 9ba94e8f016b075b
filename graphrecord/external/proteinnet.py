"""ProteinNet's SequenceExamples, as graphs of residues with no edges."""

from typing import Any

import numpy as np

from graphrecord.errors import MalformedError, UnreadableError
from graphrecord.external.dialect import DetectionContext, Dialect
from graphrecord.external.features import Record
from graphrecord.model.arrays import Array
from graphrecord.model.graph import Field, Graph
from graphrecord.model.roles import DERIVED, POINTS

_FEATURE_LISTS = {"primary", "evolutionary", "secondary", "tertiary", "mask"}
_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
_DSSP_CLASSES = "LHBEGITS"
_PICOMETRES_PER_ANGSTROM = np.float32(100)
_ROLES = {POINTS: "pos:mask,backbone:mask", DERIVED: "sequence"}


def detect_dialect(context: DetectionContext) -> Dialect | None:
    features, lists = context.first_record
    if set(features) != {"id"} or "primary" not in lists or not _FEATURE_LISTS.issuperset(lists):
        return None
    if not all(step.HasField("int64_list") for step in lists["primary"].feature):
        return None
    variants = set(context.sample_records(_detect_optional_features))
    widths = {width for width, _ in variants}
    secondary = {has_secondary for _, has_secondary in variants}
    return _ProteinNetDialect(max(widths), 0 in widths, True in secondary)


def _get_steps(record: Record, name: str) -> Any:
    return record.feature_lists[name].feature if name in record.feature_lists else ()


def _detect_optional_features(record: Record) -> tuple[int, bool]:
    """Return the profile width and whether the record has secondary structure."""
    profile = _get_steps(record, "evolutionary")
    return len(profile[0].float_list.value) if profile else 0, bool(_get_steps(record, "secondary"))


class _ProteinNetDialect:
    def __init__(self, profile_width: int, some_lack_profile: bool, has_secondary: bool) -> None:
        self._profile_width, self._has_secondary = profile_width, has_secondary
        self._adds_profile_flag = bool(profile_width) and some_lack_profile

    def decode_graph(self, record: Record) -> Graph:
        residue_count, names = len(_get_steps(record, "primary")), record.get_required("id")
        if type(names) is not list or len(names) != 1 or not residue_count:
            raise MalformedError("it needs one id and a primary sequence")
        types = _read_codes(record, "primary", residue_count, _RESIDUES)
        context: dict[str, Any] = {
            "id": str(names[0], "utf-8", "backslashreplace"),
            "sequence": "".join([_RESIDUES[code] for code in types.tolist()]),
        }
        backbone: Array = np.zeros((residue_count, 3, 3), np.float32)
        mask = np.zeros(residue_count, bool)
        if _get_steps(record, "tertiary"):
            picometres = _read_matrix(record, "tertiary", 3 * residue_count, 3)
            backbone = picometres.reshape(residue_count, 3, 3) / _PICOMETRES_PER_ANGSTROM
            mask = ~mask
            if _get_steps(record, "mask"):
                mask = _read_matrix(record, "mask", residue_count, 1)[:, 0] != 0
        nodes = {
            "residue_type": Field(types, vocabulary=_RESIDUES),
            "pos": Field(backbone[:, 1].copy(), unit="angstrom"),
            "backbone": Field(backbone, unit="angstrom", vocabulary=("N", "CA", "C")),
            "mask": Field(mask),
        }
        width, has_secondary = _detect_optional_features(record)
        if has_secondary > self._has_secondary or (
            width != self._profile_width and not self._adds_profile_flag
        ):
            raise UnreadableError(
                "its profile or secondary structure is unlike that of the sampled records. "
                "Remove the text index to have all records surveyed"
            )
        if self._profile_width:
            zero_profile = np.zeros((residue_count, self._profile_width), np.float32)
            profile = (
                _read_matrix(record, "evolutionary", residue_count, self._profile_width)
                if width
                else zero_profile
            )
            nodes["evolutionary"] = Field(profile)
        if self._adds_profile_flag:
            context["has_evolutionary"] = bool(width)
        if self._has_secondary:
            unknown = np.full(residue_count, len(_DSSP_CLASSES))
            classes = (
                _read_codes(record, "secondary", residue_count, _DSSP_CLASSES)
                if has_secondary
                else unknown
            )
            nodes["secondary"] = Field(classes, vocabulary=(*_DSSP_CLASSES, "unknown"))
        return Graph(nodes=nodes, context=context, metadata=_ROLES)


def _read_matrix(
    record: Record, name: str, rows: int, width: int, is_integer: bool = False
) -> Array:
    steps = [
        (step.int64_list if is_integer else step.float_list).value[:]
        for step in _get_steps(record, name)
    ]
    if len(steps) != rows or set(map(len, steps)) != {width}:
        raise MalformedError(f"feature list {name!r} is not {rows:,} steps of {width} number(s)")
    return np.array(steps, np.int64 if is_integer else np.float32)


def _read_codes(record: Record, name: str, count: int, letters: str) -> Array:
    codes = _read_matrix(record, name, count, 1, is_integer=True)[:, 0]
    if codes.min() < 0 or codes.max() >= len(letters):
        raise MalformedError(f"feature list {name!r} has a code outside 0 to {len(letters) - 1}")
    return codes
