"""Port selection for local servers."""

import secrets
import socket
from contextlib import suppress

from tidings.core.errors import TidingsError

LOOPBACK = "127.0.0.1"

# These ports are below the ephemeral range, so that an outgoing connection cannot bind a server's port before
# the server starts, or while it restarts.
_candidate_ports = list(range(20_000, 32_000))


def find_free_port() -> int:
    """Return a random unused loopback port that this function has not returned before."""
    while _candidate_ports:
        port = _candidate_ports.pop(secrets.randbelow(len(_candidate_ports)))
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        return port
    raise TidingsError(f"No unused port is left on {LOOPBACK} in the range that the local stack uses.")


def find_free_port_from(preferred_port: int) -> int:
    """Return the lowest free port from `preferred_port` to `preferred_port + 19`.

    The ports are tried in order, so that the result is usually the same on every run. If all 20 ports are in
    use, returns a random free port.
    """
    for port in range(preferred_port, preferred_port + 20):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    return find_free_port()
