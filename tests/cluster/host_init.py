"""The first process of a virtual host: host_init.py NAME HOSTS_TEXT, in new namespaces.

This process is the sshd for remote_shell.py. Its stdin closes when its parent ends in any way.
It then kills every process on the host, and the kernel removes the namespaces and their links.
"""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from remote_shell import EXIT, FRAME, PORT


def processes_on_host(init: int) -> list[int]:
    """The other live processes in the init's network namespace."""
    namespace = Path(f"/proc/{init}/ns/net").readlink()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "ns/net").readlink() == namespace and int(process.name) != init:
                found.append(int(process.name))
    return found


def relay(shell: subprocess.Popen[bytes], connection: socket.socket) -> None:
    assert shell.stdout
    assert shell.stderr
    with selectors.DefaultSelector() as streams:
        streams.register(shell.stdout, selectors.EVENT_READ, 1)
        streams.register(shell.stderr, selectors.EVENT_READ, 2)
        while streams.get_map():
            for stream, _ in streams.select():
                if piece := os.read(stream.fd, 1 << 16):
                    connection.sendall(FRAME.pack(stream.data, len(piece)) + piece)
                else:
                    streams.unregister(stream.fileobj)
    status = shell.wait()
    connection.sendall(FRAME.pack(EXIT, status if status >= 0 else 128 - status))


def serve(connection: socket.socket) -> None:
    """As under sshd, the command gets a bare environment and starts in another folder."""
    with connection, contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb", buffering=0) as request:
            command = json.loads(request.readline())
        with subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=connection.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": os.defpath, "HOME": str(Path.home())},
            cwd="/",
            start_new_session=True,
        ) as shell:
            relay(shell, connection)
        # Closing with input unread would reset the connection, and lose the end of the answer.
        while connection.recv(1 << 16):
            pass


def accept(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()


def set_up_host(name: str, hosts_text: str) -> None:
    socket.sethostname(name)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    hosts = Path("/dev/shm/hosts")
    hosts.write_text(hosts_text)
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    hosts.unlink()
    # UCX and libfabric look for network cards in /sys. Some containers forbid this mount.
    subprocess.run(["mount", "-t", "sysfs", "sysfs", "/sys"], capture_output=True, check=False)


def main() -> None:
    name, hosts_text = sys.argv[1:]
    if processes_on_host(os.getpid()):
        sys.exit("host_init.py runs only in a network namespace of its own")
    set_up_host(name, hosts_text)
    threading.Thread(target=accept, args=[socket.create_server(("", PORT))], daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
    while remaining := processes_on_host(os.getpid()):
        for process in remaining:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.01)


if __name__ == "__main__":
    main()
