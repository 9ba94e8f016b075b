"""A read-only FUSE mount of a directory that adds latency to each read, to simulate NFS.

The server implements the kernel protocol (linux/fuse.h) in one thread, which leaves the other cores
to the reader. Mounting requires root and /dev/fuse.
"""

import contextlib
import ctypes
import errno
import os
import select
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

LOOKUP, GETATTR, OPEN, READ, INIT, OPENDIR, READDIR = 1, 3, 14, 15, 26, 27, 28
NO_REPLY_OPCODES = 2, 36, 42  # FORGET, INTERRUPT, BATCH_FORGET
NO_OP_OPCODES = 18, 25, 29  # RELEASE, FLUSH, RELEASEDIR
ASYNC_READ, MAX_PAGES, DIRECT_IO, KEEP_CACHE = 1, 1 << 22, 1, 2
MAX_BACKGROUND_REQUESTS = 64
REQUEST_HEADER, REPLY_HEADER = struct.Struct("<IIQQ16x"), struct.Struct("<IiQ")
ROOT_NODE, CACHE_TIMEOUT_SECONDS = 1, 86400


@contextlib.contextmanager
def mount_with_latency(directory, delay, cached=True):
    """Mount `directory` with `delay` seconds of latency per read, and yield the mount point.

    If `cached` is False, reads bypass the page cache, so read-ahead advice has no effect.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/dev/fuse", "r+b", 0) as device, tempfile.TemporaryDirectory() as mount_point:
        descriptor = device.fileno()
        options = f"fd={descriptor},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        if libc.mount(b"slow", mount_point.encode(), b"fuse", ctypes.c_ulong(1), options.encode()):
            raise OSError(ctypes.get_errno(), "cannot mount through FUSE")
        command = [sys.executable, __file__, *map(str, (descriptor, directory, delay, int(cached)))]
        server = subprocess.Popen(command, pass_fds=[descriptor])
        device.close()
        try:
            yield Path(mount_point)
        finally:
            # MNT_DETACH: succeeds even if files are still open.
            libc.umount2(mount_point.encode(), 2)
            server.kill()
            server.wait()


class FuseServer:
    def __init__(self, directory, cached):
        self.paths = dict(enumerate([directory, *sorted(directory.iterdir())], ROOT_NODE))
        self.nodes = {
            path.name.encode(): node for node, path in self.paths.items() if node > ROOT_NODE
        }
        self.files = {node: os.open(path, os.O_RDONLY) for node, path in self.paths.items()}
        self.open_flags = KEEP_CACHE if cached else DIRECT_IO

    def pack_attributes(self, node):
        status = self.paths[node].stat()
        return struct.pack("<QQQ36xII12xI4x", node, status.st_size, 0, status.st_mode, 1, 4096)

    def handle_request(self, opcode, node, body):
        """Return the reply body as bytes, or an errno value."""
        if opcode == READ:
            _, offset, count = struct.unpack_from("<QQI", body)
            return os.pread(self.files[node], count, offset)
        if opcode == INIT:
            limits = (
                1 << 20,
                ASYNC_READ | MAX_PAGES,
                MAX_BACKGROUND_REQUESTS,
                MAX_BACKGROUND_REQUESTS,
                1 << 17,
                1,
                256,
            )
            return struct.pack("<IIIIHHIIH34x", 7, 31, *limits)
        if opcode == LOOKUP:
            if not (node := self.nodes.get(body.rstrip(b"\0"))):
                return errno.ENOENT
            return struct.pack(
                "<QQQQ8x", node, 0, CACHE_TIMEOUT_SECONDS, CACHE_TIMEOUT_SECONDS
            ) + self.pack_attributes(node)
        if opcode == GETATTR:
            return struct.pack("<Q8x", CACHE_TIMEOUT_SECONDS) + self.pack_attributes(node)
        if opcode in (OPEN, OPENDIR):
            return struct.pack("<QI4x", 0, self.open_flags * (opcode == OPEN))
        if opcode == READDIR:
            offset_index = struct.unpack_from("<QQ", body)[1]
            return b"".join(
                struct.pack("<QQII", node, node - ROOT_NODE, len(name), 8)
                + name
                + bytes(-len(name) % 8)
                for name, node in list(self.nodes.items())[offset_index : offset_index + 12]
            )
        return b"" if opcode in NO_OP_OPCODES else errno.ENOSYS

    def serve(self, device, delay):
        pending_reads = deque()
        while True:
            while pending_reads and pending_reads[0][0] <= time.monotonic():
                self.send_reply(device, *pending_reads.popleft()[1:])
            timeout = max(pending_reads[0][0] - time.monotonic(), 0) if pending_reads else None
            if select.select([device], [], [], timeout)[0]:
                request = os.read(device, 1 << 18)
                _, opcode, request_id, node = REQUEST_HEADER.unpack_from(request)
                arguments = request_id, opcode, node, request[REQUEST_HEADER.size :]
                if opcode == READ:
                    pending_reads.append((time.monotonic() + delay, *arguments))
                elif opcode not in NO_REPLY_OPCODES:
                    self.send_reply(device, *arguments)

    def send_reply(self, device, request_id, *arguments):
        result = self.handle_request(*arguments)
        code, data = (-result, b"") if isinstance(result, int) else (0, result)
        with contextlib.suppress(FileNotFoundError):  # The reader was interrupted.
            os.writev(
                device, [REPLY_HEADER.pack(REPLY_HEADER.size + len(data), code, request_id), data]
            )


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # Raised when the file system is unmounted.
        FuseServer(Path(sys.argv[2]), int(sys.argv[4])).serve(int(sys.argv[1]), float(sys.argv[3]))
