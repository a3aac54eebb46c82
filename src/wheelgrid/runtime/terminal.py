"""Connecting the user's terminal to a shell in a container."""

import os
import socket as sockets
import termios
import threading
import tty
from contextlib import ExitStack, suppress
from typing import Any


def converse(container: Any, attached: Any) -> None:
    from docker.utils.socket import frames_iter

    connection = getattr(attached, "_sock", attached)
    connection.settimeout(None)

    def send_keys() -> None:
        with suppress(OSError):
            while keys := os.read(0, 4096):
                connection.sendall(keys)
            connection.shutdown(sockets.SHUT_WR)

    with ExitStack() as restore:
        if is_terminal := os.isatty(0):
            size = os.get_terminal_size(0)
            container.resize(size.lines or 24, size.columns or 80)
            restore.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0)
        threading.Thread(target=send_keys, daemon=True).start()
        for stream, data in frames_iter(attached, is_terminal):
            os.write(stream, data)
