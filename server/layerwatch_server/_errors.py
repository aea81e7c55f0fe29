"""Errors that a user can act on."""

import errno
import os


class StartupError(Exception):
    """Why the server cannot start, or a command cannot go on, in one line."""


def address_error(host: str, port: int, flag: str, number: int | None) -> str:
    if number == errno.EADDRINUSE:
        return f"port {port} on {host} is already in use: free it, or choose another with {flag}"
    return f"cannot listen on {host} port {port}: {os.strerror(number or 0)}"
