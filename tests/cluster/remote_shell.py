"""ssh for virtual hosts: remote_shell.py HOST COMMAND...

The connection crosses the virtual network, so a cut link stalls it as it would stall ssh.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import threading

PORT = 514
# The answer is a series of frames: stdout or stderr with a length, and last EXIT with the status.
FRAME = struct.Struct("!BI")
EXIT = 0
NO_CONNECTION = 255


def send_input(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while piece := os.read(0, 1 << 16):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)


def run(host: str, command: str) -> int:
    connection = socket.create_connection((host, PORT))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(json.dumps(command).encode() + b"\n")
    threading.Thread(target=send_input, args=[connection], daemon=True).start()
    answer = connection.makefile("rb")
    while len(head := answer.read(FRAME.size)) == FRAME.size:
        kind, number = FRAME.unpack(head)
        if kind == EXIT:
            return int(number)
        stream = sys.stdout.buffer if kind == 1 else sys.stderr.buffer
        stream.write(answer.read(number))
        stream.flush()
    raise ConnectionError("the connection was closed")


if __name__ == "__main__":
    try:
        sys.exit(run(sys.argv[1], " ".join(sys.argv[2:])))
    except OSError as error:
        print(f"remote shell: {sys.argv[1]}: {error}", file=sys.stderr)
        sys.exit(NO_CONNECTION)
