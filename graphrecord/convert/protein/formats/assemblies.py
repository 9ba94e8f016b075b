"""Builds biological assemblies: the copies of chains that form the functional molecule."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import gemmi

from graphrecord.convert.protein.formats import INVALID_FILE_ADVICE
from graphrecord.errors import GraphRecordError
from graphrecord.system.limits import require_memory

CATEGORIES = ("pdbx_struct_assembly_gen", "pdbx_struct_oper_list")
_WORKING_BYTES_PER_ATOM = 700
_REMARK = re.compile(rb"\nREMARK 350.*")
_RANGE = re.compile(r"(\d+)-(\d+)")
_MATRIX_TAGS = [f"matrix[{row}][{column}]" for row in (1, 2, 3) for column in (1, 2, 3)]


class Assembly(NamedTuple):
    model: gemmi.Model
    unused: gemmi.Model  # the deposited residues that have no copy in `model`
    copy_counts: Counter[str]  # by chain name in a PDB file, and by subchain in mmCIF


def build_pdb_assembly(header: bytes, name: str, model: gemmi.Model) -> Assembly:
    remarks = b"".join(_REMARK.findall(header)) + b"\n"
    assembly_by_name = {
        assembly.name: assembly for assembly in gemmi.read_pdb_string(remarks).assemblies
    }
    _require_assembly(name, assembly_by_name)
    atom_counts = Counter[str]()
    for chain in model:
        atom_counts[chain.name] += chain.count_atom_sites()
    copies = [
        (generator.chains, len(generator.operators))
        for generator in assembly_by_name[name].generators
    ]
    _require_assembly_memory(name, atom_counts, copies)
    return _build_assembly(assembly_by_name[name], model)


def build_mmcif_assembly(block: gemmi.cif.Block, name: str, model: gemmi.Model) -> Assembly:
    """Parse the operators here, because gemmi skips products such as (X0)(1-60)."""
    tags = ["assembly_id", "oper_expression", "asym_id_list"]
    table = block.find("_pdbx_struct_assembly_gen.", tags)
    rows = [["".join(gemmi.cif.as_string(value).split()) for value in row] for row in table]
    _require_assembly(name, [row[0] for row in rows])
    transforms = _read_transforms(block)
    generator_specs = [
        (subchains.split(","), _parse_operator_expression(expression, transforms))
        for assembly_id, expression, subchains in rows
        if assembly_id == name
    ]
    atom_counts = Counter[str]()
    for subchain in model.subchains():
        atom_counts[subchain.subchain_id()] += sum(map(len, subchain))
    _require_assembly_memory(
        name,
        atom_counts,
        [(subchain_ids, math.prod(map(len, factors))) for subchain_ids, factors in generator_specs],
    )
    assembly = gemmi.Assembly(name)
    for subchains, factors in generator_specs:
        generator = gemmi.Assembly.Gen()
        generator.subchains = subchains
        for product in itertools.product(*factors):
            operator = gemmi.Assembly.Operator()
            operator.transform = functools.reduce(gemmi.Transform.combine, product)
            generator.operators.append(operator)
        assembly.generators.append(generator)
    return _build_assembly(assembly, model)


def _read_transforms(block: gemmi.cif.Block) -> dict[str, gemmi.Transform]:
    transforms = {}
    tags = ["id", *_MATRIX_TAGS, "vector[1]", "vector[2]", "vector[3]"]
    for name, *cells in block.find("_pdbx_struct_oper_list.", tags):
        numbers = [gemmi.cif.as_number(cell) for cell in cells]
        matrix = gemmi.Mat33([numbers[:3], numbers[3:6], numbers[6:9]])
        transforms[gemmi.cif.as_string(name)] = gemmi.Transform(matrix, gemmi.Vec3(*numbers[9:]))
    return transforms


def _parse_operator_expression(
    expression: str, transform_by_name: Mapping[str, gemmi.Transform]
) -> list[list[gemmi.Transform]]:
    """Parse an operator expression: (1,3-4)(X0) gives the transforms [[1, 3, 4], [X0]]."""
    factors = []
    for factor in expression.strip("()").split(")("):
        transforms = []
        for token in factor.split(","):
            range_match = _RANGE.fullmatch(token)
            for name in (
                map(str, range(int(range_match[1]), int(range_match[2]) + 1))
                if range_match
                else [token]
            ):
                if name not in transform_by_name:
                    raise GraphRecordError(
                        f"its assembly uses the operator {name!r}, which _pdbx_struct_oper_list "
                        f"lacks. {INVALID_FILE_ADVICE}"
                    )
                transforms.append(transform_by_name[name])
        factors.append(transforms)
    return factors


def _require_assembly(name: str, assembly_names: Iterable[str]) -> None:
    if name not in (names := list(dict.fromkeys(assembly_names))):
        alternatives = f", only {', '.join(names[:50])}" if names else ", nor any other"
        raise GraphRecordError(
            f"has no assembly {name!r}{alternatives}. Change --assembly, or remove the file "
            "from the inputs."
        )


def _require_assembly_memory(
    name: str, atom_counts: Counter[str], copies: list[tuple[list[str], int]]
) -> None:
    atom_count = sum(
        [
            copy_count * max(1, sum([atom_counts[chain_id] for chain_id in chain_ids]))
            for chain_ids, copy_count in copies
        ]
    )
    description = f"Assembly {name}, of {atom_count:,} atoms,"
    advice = "Omit --assembly, or remove the file from the inputs."
    require_memory(atom_count * _WORKING_BYTES_PER_ATOM, description, advice)


def _build_assembly(assembly: gemmi.Assembly, model: gemmi.Model) -> Assembly:
    """Copies keep their chain's name, as in the wwPDB's .pdb1 files."""
    copy_counts, unused = Counter[str](), gemmi.Model(1)
    for generator in assembly.generators:
        chain_ids = generator.chains or generator.subchains
        copy_counts.update(dict.fromkeys(chain_ids, len(generator.operators)))
    by_subchain = any(generator.subchains for generator in assembly.generators)
    for chain in model:
        for span in chain.subchains():
            if not copy_counts[span.subchain_id() if by_subchain else chain.name]:
                unused.add_chain(gemmi.Chain(chain.name)).append_residues(list(span))
    copies = gemmi.make_assembly(assembly, model, gemmi.HowToNameCopiedChain.Dup)
    return Assembly(copies, unused, copy_counts)
