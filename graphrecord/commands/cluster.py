"""The workers of a Dask cluster, as a `concurrent.futures` executor."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor

from graphrecord.errors import GraphRecordError, import_extra


@contextlib.contextmanager
def open_dask_executor(address: str) -> Iterator[Executor]:
    """Yield an executor for the Dask scheduler at `address`.

    Tasks wait for workers and are retried if their worker dies. Exiting cancels pending tasks.
    """
    distributed = import_extra("distributed", "dask")
    try:
        # Validate first: a Client that fails to parse the address delays process exit by a minute.
        distributed.comm.addressing.get_address_host_port(address)
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise GraphRecordError(
            f"{address}: cannot connect to the Dask scheduler: {error}. "
            "Pass its address as tcp://HOST:PORT."
        ) from None
    with client:
        try:
            # Tasks read and write files, so Dask must not deduplicate them as pure functions.
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise GraphRecordError(
                f"{address}: several workers died on the same task, possibly out of memory. "
                "Increase the workers' memory and run the command again."
            ) from error
        except Exception as error:
            if not isinstance(error, CancelledError) and client.status == "running":
                raise
            raise GraphRecordError(
                f"{address}: the scheduler disconnected or cancelled the tasks. "
                "Run the command again."
            ) from error
