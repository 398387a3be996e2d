"""The errors that only the client library raises."""

from tidings.core.errors import TidingsError


class PublishError(TidingsError):
    """A `publish` call was rejected, or did not succeed within its timeout.

    Kafka has stored the call's first `published_count` records. If `code` is `UNAVAILABLE`, Kafka might
    have stored later records too.
    """

    def __init__(self, code: str, message: str, status: int | None = None, index: int | None = None) -> None:
        super().__init__(code, message, status, index)
        self.code, self.message = code, message
        self.status = status  # the HTTP status of the last response, if there was one
        self.index = index  # the index of the rejected record among the call's arguments
        self.published_count = 0

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class VerificationError(TidingsError, ValueError):
    """A request is not an authentic, recent webhook."""
