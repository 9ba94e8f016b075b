"""Runs programs in subprocesses and under torchrun, bound to loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).resolve().parent


def run_subprocess(command, directory, **options):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(TESTS_DIRECTORY), str(TESTS_DIRECTORY.parent)]),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=directory, env=environment, **pipes, **options) as process:
        try:
            output = process.communicate(timeout=300)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # On SIGTERM, torchrun also terminates its ranks.
            raise
    assert process.returncode == 0, output
    return output


def run_torchrun(rank_count, program, directory):
    return run_subprocess(
        [sys.executable, __file__, f"--nproc-per-node={rank_count}", str(program)], directory
    )


def run_torchrun_agent(program, directory):
    """Run one of two torchrun agents, with a rendezvous file in `directory` and one restart."""
    rendezvous_options = (
        f"--rdzv-endpoint={Path(directory) / 'rendezvous'}",
        "--rdzv-conf=store_type=file",
    )
    options = (
        "--nnodes=2",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
        "--rdzv-id=test",
        *rendezvous_options,
    )
    return run_subprocess([sys.executable, __file__, *options, str(program)], directory)


if __name__ == "__main__":
    # torchrun's TCPStore listens on all interfaces by default, so pass it a loopback socket.
    import torch.distributed.run
    from torch.distributed import TCPStore
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous, static_tcp_rendezvous

    listener = socket.create_server(("127.0.0.1", 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    static_tcp_rendezvous.TCPStore = lambda *args, **kwargs: TCPStore(
        *args, **kwargs, master_listen_fd=descriptor
    )
    dynamic_rendezvous.DynamicRendezvousHandler._create_tcp_store_server = lambda *_: TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=descriptor
    )
    address_options = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    torch.distributed.run.main([*address_options, *sys.argv[1:]])
