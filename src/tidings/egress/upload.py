"""Finishes sending a request body after the receiver has responded."""

import asyncio
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable, Sequence
from time import monotonic

from tidings.egress.errors import UploadTimeoutError

POLL_INTERVAL_SECONDS = 0.025

# The layers of one connection: the TCP transport first, then each TLS transport above it.
TransportStack = Sequence[asyncio.Transport]


def count_unsent_bytes(transports: TransportStack) -> int:
    """Count the bytes in the write buffers of `transports` and, on Linux, in the socket's send queue.

    A byte stays in the send queue until the peer acknowledges it.
    """
    byte_count = sum(transport.get_write_buffer_size() for transport in transports)
    # Only Linux reports a socket's send queue through this ioctl.
    if sys.platform == "linux" and not transports[0].is_closing():
        descriptor = transports[0].get_extra_info("socket").fileno()
        byte_count += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
    return byte_count


def discard_unsent_bytes(transports: TransportStack) -> None:
    """Set SO_LINGER to 0, so that closing the socket discards its send queue and sends a TCP reset."""
    if not transports[0].is_closing():
        linger = struct.pack("ii", 1, 0)
        transports[0].get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


async def wait_until_sent(transports: TransportStack, is_open: Callable[[], bool], deadline: float) -> None:
    """Wait until every byte is sent, the connection is lost, or `deadline` passes.

    Raises UploadTimeoutError if `deadline` passes while the peer is still reading. The peer counts as reading
    if the unsent byte count decreased during the second half of the wait.
    """
    started_at = last_progress_at = monotonic()
    previous_count = 0
    while is_open() and (unsent_count := count_unsent_bytes(transports)):
        now = monotonic()
        if unsent_count < previous_count:
            last_progress_at = now
        previous_count = unsent_count
        if now >= deadline:
            if last_progress_at > (started_at + deadline) / 2:
                raise UploadTimeoutError
            return
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
