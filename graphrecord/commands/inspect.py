"""graphrecord-inspect: show the schema, columns, sizes and one record of any TFRecord dataset."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from graphrecord.commands.terminal import add_storage_options, print_stdout, run_command
from graphrecord.errors import DataCorruptionError, GraphRecordError
from graphrecord.external.feature_specs import parse_feature_arguments
from graphrecord.inspection.plot import plot
from graphrecord.inspection.summary import summarize_dataset
from graphrecord.inspection.text import format_summary


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphrecord-inspect", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files, directories, globs or URLs of one dataset")
    add("--record", type=int, metavar="N", help="the record to show (default: 0; -1 is the last)")
    add("--full", action="store_true", help="show all of the record's values")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", type=Path, metavar="FILE", help="plot the record to a .png, .svg or .pdf file")
    add("--schema", metavar="FILE", help="external schema file, if not in the data's directory")
    add(
        "--features",
        action="append",
        default=[],
        metavar="NAME=KIND",
        help="the dtype and shape of an external feature, such as 'pos=float32[node,3]'",
    )
    add_storage_options(parser)
    arguments = parser.parse_intermixed_args(argv)
    return run_command(lambda: _run_inspection(arguments))


def _run_inspection(arguments: argparse.Namespace) -> int:
    try:
        summary, graph = summarize_dataset(
            arguments.paths,
            arguments.record,
            arguments.full,
            features=parse_feature_arguments(arguments.features),
            schema=arguments.schema,
            storage_options=arguments.storage_options,
        )
    except DataCorruptionError as error:
        raise error.issue.to_error("Run graphrecord-verify on the file.") from None
    if arguments.plot:
        if graph is None:
            raise GraphRecordError(
                f"{summary['files'][0]}: contains no graph to plot. Omit --plot."
            )
        plot(graph, arguments.plot)
    if arguments.json:
        print_stdout(json.dumps(summary, allow_nan=False))
    else:
        for line in format_summary(summary):
            print_stdout(line)
    return 0
