"""Terminal output, error handling and options shared by the commands."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from graphrecord.errors import GraphRecordError, escape_unprintable


def print_stdout(text: str) -> None:
    print(escape_unprintable(text))


def print_stderr(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr)


def add_storage_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--storage-options",
        type=_parse_json_object,
        metavar="JSON",
        help="fsspec options for URLs, such as '{\"anon\": true}'",
    )


def _parse_json_object(text: str) -> dict[str, Any]:
    """Raise ArgumentTypeError, because argparse's default error would echo secrets in `text`."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('expected a JSON object, such as {"anon": true}')


def run_command(main: Callable[[], int]) -> int:
    """Call `main` and return its exit status. A user error prints one line and returns 2."""
    logging.basicConfig(format="warning: %(message)s")
    try:
        exit_status = main()
        sys.stdout.flush()
    except BrokenPipeError:
        # Redirect stdout, or the flush at interpreter exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (GraphRecordError, OSError) as error:
        print_stderr(f"error: {error}")
        return 2
    except MemoryError:
        print_stderr("error: out of memory.")
        return 2
    except KeyboardInterrupt:
        print_stderr("interrupted")
        return 130
    return exit_status


@contextlib.contextmanager
def show_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances a progress bar, which is shown only if stderr is a TTY."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
