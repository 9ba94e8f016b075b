"""Azure Blob Storage, whose server-side copies are asynchronous."""

import time
from typing import Any

AZURE_SCHEMES = "az", "abfs", "abfss"
POLL_INTERVAL_SECONDS = 0.5


def wait_for_copy(client: Any, target_path: str) -> None:
    """Wait until the copy to `target_path` succeeds: adlfs's `cp_file` only starts it.

    Its `info` omits the copy status, so this uses the underlying Azure client.
    """
    from fsspec.asyn import sync

    async def get_copy_properties() -> Any:
        container, blob, _ = client.split_path(target_path)
        async with client.service_client.get_blob_client(container, blob) as blob_client:
            return (await blob_client.get_blob_properties()).copy

    while (copy := sync(client.loop, get_copy_properties)).status == "pending":
        time.sleep(POLL_INTERVAL_SECONDS)
    if copy.status != "success":
        raise OSError(f"the copy has status {copy.status!r}: {copy.status_description}")
