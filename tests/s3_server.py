"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
}
_SERVICES = ("s3", "master", "volume", "filer")


def _find_executable():
    executable = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "weed", "bin"))
    assert executable, "SeaweedFS's `weed` is not on PATH. Run `make test-all` to install it."
    return executable


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class S3Server:
    """An S3 server whose data, in `directory`, persists across restarts.

    Pass its `options` attribute as `storage_options` to connect to it.
    """

    def __init__(self, directory):
        os.environ.update(ENVIRONMENT)
        self._directory, self._process = Path(directory), None
        self._ports = _find_free_ports(2 * len(_SERVICES))
        self.port = self._ports[0]
        self.options = {
            "key": ACCESS_KEY,
            "secret": SECRET_KEY,
            "endpoint_url": f"http://127.0.0.1:{self.port}",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def fs(self):
        return self._create_client({"retries": {"mode": "standard", "total_max_attempts": 5}})

    def _create_client(self, config):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False, config_kwargs=config)

    def make_directory_url(self):
        """Return the URL of a new, empty directory."""
        return f"s3://data/{uuid.uuid4().hex[:8]}"

    def start(self):
        credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write"]}
        (self._directory / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=. -s3 -s3.iam=false"
        flags += " -s3.config=s3.json -s3.port.iceberg=0 -volume.max=64 -volume.minFreeSpace=0"
        flags += " -master.raftHashicorp -master.electionTimeout=1s"
        flags += " -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        for name, http_port, grpc_port in zip(
            _SERVICES, self._ports[::2], self._ports[1::2], strict=True
        ):
            flags += f" -{name}.port={http_port} -{name}.port.grpc={grpc_port}"
        with open(self._directory / "log", "ab") as log:
            command = [_find_executable(), "-logtostderr", "server", *flags.split()]
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def _wait_until_ready(self):
        deadline = time.monotonic() + 90
        probe = self._create_client({"retries": {"total_max_attempts": 1}, "read_timeout": 2})
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                socket.create_connection(("127.0.0.1", self.port)).close()
                if not probe.exists("data"):
                    probe.mkdir("data")
                probe.pipe("data/ready", bytes(4096))
                return
            time.sleep(0.1)
        raise RuntimeError(f"weed did not start:\n{(self._directory / 'log').read_text()[-3000:]}")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()
