"""The base class of the local servers."""

from abc import ABC, abstractmethod
from typing import Self

from tidings.local.servers.steps import Steps, run_steps


class Server(ABC):
    """A server that can be stopped and restarted with the same ports and data."""

    @abstractmethod
    def start_in_steps(self) -> Steps:
        """Return a generator that downloads, initializes and starts the server. It skips finished work."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the server and block until it has exited. Does nothing if it is not running."""

    def start(self) -> None:
        """Start the server and block until it accepts requests. Does nothing if it is already running."""
        run_steps(self.start_in_steps())

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
