"""Joins the standard streams to a port on loopback. The first byte of output says whether that worked."""

import os
import socket
import sys
import threading


def connect(port: int) -> socket.socket:
    for host in ("127.0.0.1", "::1"):
        try:
            return socket.create_connection((host, port))
        except OSError:
            pass
    os.write(1, b"-")
    sys.exit(1)


def send(server: socket.socket) -> None:
    for chunk in iter(lambda: os.read(0, 65536), b""):
        server.sendall(chunk)
    server.shutdown(socket.SHUT_WR)


connection = connect(int(sys.argv[1]))
os.write(1, b"+")
threading.Thread(target=send, args=(connection,), daemon=True).start()
for answer in iter(lambda: connection.recv(65536), b""):
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
