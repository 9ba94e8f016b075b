"""Conversion and verification on a real Dask cluster with worker processes, bound to loopback."""

import os
import signal
import tarfile
import time
from pathlib import Path

import pytest
from distributed import LocalCluster

from graphrecord import GraphRecordError, Reader, convert_files
from graphrecord.commands import convert, verify
from graphrecord.commands.cluster import open_dask_executor
from graphrecord.convert import tasks as planning

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as local_cluster:
        yield local_cluster


@pytest.fixture(autouse=True)
def create_inputs(cluster, tmp_path, monkeypatch):
    """Create inputs at relative paths, outside the workers' working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "MIN_TASK_BYTES", 1)
    Path("in").mkdir()
    Path("in/loose.pdb").write_bytes((STRUCTURES / "helix.pdb").read_bytes())
    for number in range(3):
        with tarfile.open(f"in/{number}.tar", "w") as archive:
            for path in sorted(STRUCTURES.iterdir()):
                archive.add(path, f"{number}-{path.name}")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_cluster_listens_only_on_loopback(cluster):
    import psutil

    processes = [psutil.Process(), *(psutil.Process(w.pid) for w in cluster.workers.values())]
    sockets = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {
        LOOPBACK
    }


def test_commands_on_cluster_match_local_results(cluster, capsys):
    Path("in/bad.pdb").write_text("nothing")
    Path("in/cut.tar").write_bytes(Path("in/0.tar").read_bytes()[:3000])
    scheduler_arguments = ["--scheduler", cluster.scheduler_address]
    command = ["in", "--shard-bytes", "30000", "--compression", "zstd", "-o"]
    assert convert.main([*command, "remote/g.tfrecord", *scheduler_arguments]) == 2
    assert "error: in/cut.tar: incomplete or corrupt tar" in capsys.readouterr().err
    assert convert.main([*command, "remote/g.tfrecord", "--skip-bad", *scheduler_arguments]) == 0
    assert convert.main([*command, "local/g.tfrecord", "--skip-bad", "--workers", "1"]) == 0
    assert read_files("remote") == read_files("local")
    assert verify.main(["remote/g.tfrecord", *scheduler_arguments]) == 0
    assert "OK: 16 record(s)" in capsys.readouterr().out
    shard = min(Path("remote").glob("*.tfrecord"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert verify.main(["remote/g.tfrecord", *scheduler_arguments]) == 1


def test_workers_read_and_write_s3(cluster, s3):
    url = s3.make_directory_url()
    s3.fs.put("in", f"{url}/in", recursive=True)
    options = {"shard_bytes": 60000, "storage_options": s3.options}
    with open_dask_executor(cluster.scheduler_address) as executor:
        convert_files(f"{url}/in", f"{url}/out/g.tfrecord", executor=executor, **options)
    convert_files("in", "local/g.tfrecord", workers=1, **options)
    stored = {name.rpartition("/")[2]: s3.fs.cat(name) for name in s3.fs.find(f"{url}/out")}
    assert stored == read_files("local")


def test_worker_killed_during_task_loses_and_duplicates_no_graphs(cluster, tmp_path):
    worker_pids, driver_pid = {worker.pid for worker in cluster.workers.values()}, os.getpid()

    def kill_worker_once(graph):
        assert os.getpid() != driver_pid
        time.sleep(0.02)
        yield graph
        if graph["id"] == "1-helix" and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

    with open_dask_executor(cluster.scheduler_address) as executor:
        options = {"shard_bytes": 60000, "executor": executor}
        convert_files("in", "remote/g.tfrecord", featurise=kill_worker_once, **options)
    assert int(Path("killed").read_text()) in worker_pids
    convert_files("in", "local/g.tfrecord", shard_bytes=60000, workers=1)
    assert read_files("remote") == read_files("local")
    assert len(Reader("remote/g.tfrecord")) == 16


@pytest.mark.parametrize("address", ["http://127.0.0.1:8787", "127.0.0.1:abc", "127.0.0.1"])
def test_invalid_scheduler_address_is_rejected(address, monkeypatch):
    monkeypatch.setattr(
        "distributed.Client",
        lambda *_, **__: pytest.fail("Client must not be created: it hangs at exit"),
    )
    with pytest.raises(GraphRecordError, match="tcp://HOST:PORT"), open_dask_executor(address):
        pass
