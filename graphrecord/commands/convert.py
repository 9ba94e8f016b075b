"""graphrecord-convert: convert structures, graph datasets and TFRecord files to graph records."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from graphrecord.commands.terminal import (
    add_storage_options,
    print_stderr,
    print_stdout,
    run_command,
    show_progress,
)
from graphrecord.convert.source import Option, Source, get_source_types

_DESCRIPTION = """\
Convert protein structures (PDB, mmCIF and others) to graphs for training.
Also converts graph datasets (TU, OGB, NumPy, PyG) and TFRecord files.

examples:
  %(prog)s structures/ -o proteins.tfrecord
  %(prog)s pdb.tar.gz -o chains.tfrecord --per-chain --lean
  %(prog)s structures/ -o labelled.tfrecord --labels y.csv --target y
  %(prog)s new/ -o data/more.tfrecord --like data
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    arguments = vars(parser.parse_intermixed_args(argv))
    if {"scheduler", "workers"} <= arguments.keys():
        parser.error("--scheduler uses all of the cluster's workers; leave out --workers")
    return run_command(lambda: _run_conversion(arguments))


def _run_conversion(arguments: dict[str, Any]) -> int:
    # Imported lazily to keep --help fast.
    from graphrecord.commands.cluster import open_dask_executor
    from graphrecord.convert.job import convert_files

    inputs, address = arguments.pop("inputs", []), arguments.pop("scheduler", None)
    with contextlib.nullcontext() if address is None else open_dask_executor(address) as executor:
        summary = convert_files(inputs, **arguments, executor=executor, progress=show_progress)
    print_stdout(str(summary))
    for note in summary.iter_notes():
        print_stderr(note)
    return 0


def _build_parser() -> argparse.ArgumentParser:
    """Omitted options are not passed to `convert_files`, so defaults are defined only there."""
    parser = argparse.ArgumentParser(
        prog="graphrecord-convert",
        usage="%(prog)s INPUT... -o OUTPUT [options]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="a file, directory, glob or archive, or its URL")
    add("-o", "--output", required=True, help="the TFRecord file or URL to write")
    add("-h", "--help", action="help", help="show this help")

    protein_source, *other_sources = get_source_types()
    _add_source_options(parser, protein_source)

    add = parser.add_argument_group("targets").add_argument
    add("--labels", metavar="TABLE", help="a CSV, TSV, .xlsx or Parquet table, joined by id")
    add("--id-column", metavar="COLUMN", help="the column of ids (default: id)")
    add("--target", action="append", metavar="COLUMN", help="numbers or class names; repeatable")
    add("--classes", action="append", metavar="COLUMN", help="a target whose numbers are classes")
    add("--multi-label", action="append", metavar="COLUMN", help="a target with class lists")
    add("--residue-column", metavar="COLUMN", help="residue numbers, for per-residue labels")
    add("--chain-column", metavar="COLUMN", help="chains, with --per-chain or --residue-column")
    add("--target-field", metavar="NAME", help="the field that stores the targets (default: y)")
    add(
        "--unlabelled",
        choices=["stop", "skip", "nan"],
        help="how to handle a missing label (default: stop)",
    )

    add = parser.add_argument_group("input selection").add_argument
    add("--list-file", metavar="FILE", help="more INPUTs, or the chains to select, such as 1abcA")
    add("--id-pattern", metavar="REGEX", help="extract each id from the name: '(.*)_protein'")
    add("--like", metavar="DATA", help="extend DATA: reuse its settings and skip its ids")
    add("--skip-bad", action="store_true", help="skip bad inputs; list them in OUTPUT.skipped.txt")
    add("--allow-repeated-ids", action="store_true", help="keep inputs with duplicate ids")

    writing_group = parser.add_argument_group("writing")
    add = writing_group.add_argument
    add("--overwrite", action="store_true", help="replace OUTPUT if it exists")
    add("--compression", choices=["zstd", "none"], help="per record (default: zstd if --lean)")
    add(
        "--shard-bytes",
        type=_parse_positive_integer,
        metavar="N",
        help="write shards of at most N bytes",
    )
    add("--shuffle", action="store_true", help="store the graphs in a random order")
    add("--seed", type=int, metavar="N", help="the seed for --shuffle (default: 0)")
    add(
        "--workers",
        type=_parse_positive_integer,
        metavar="N",
        help="number of processes (default: all cores)",
    )
    add("--scheduler", metavar="ADDRESS", help="convert on the workers of this Dask scheduler")
    add_storage_options(writing_group)

    for source in other_sources:
        _add_source_options(parser, source)
    return parser


def _add_source_options(parser: argparse.ArgumentParser, source: type[Source]) -> None:
    group = parser.add_argument_group(source.title)
    for option in source.options:
        group.add_argument(f"--{option.name.replace('_', '-')}", **_get_argparse_kwargs(option))


def _get_argparse_kwargs(option: Option) -> dict[str, Any]:
    help_text = option.help.replace("%", "%%")
    if option.default is False:
        return {"action": "store_true", "help": help_text}
    return {
        "action": "append" if option.repeated else "store",
        "type": option.parse,
        "choices": option.choices or None,
        "metavar": option.metavar,
        "help": help_text,
    }


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
