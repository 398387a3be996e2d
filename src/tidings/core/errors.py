"""Expected errors, which are reported to a user. Any other unhandled exception is a bug."""

from typing import ClassVar


class TidingsError(Exception):
    """The base class of expected errors, which are reported as one line without a traceback."""


class ConfigurationError(TidingsError):
    """The installation is misconfigured, so a retry cannot succeed."""


class UnavailableError(TidingsError):
    """A dependency such as Kafka or PostgreSQL is unavailable. Never counted as an endpoint's failure."""


class MaintenanceError(UnavailableError):
    """A command such as `migrate` has fenced the workers. They wait, with no timeout, until it finishes."""


class FencedError(TidingsError):
    """Another process has acquired this process's partitions, or the database was restored."""


class CheckpointOutOfRangeError(TidingsError):
    """A stage's next offset is outside the range that its topic retains."""


class RequestError(TidingsError):
    """A rejected request. `code` is stable, and `message` names the cause."""

    status: ClassVar[int] = 400
    index: int | None = None  # the index of the invalid record in a batch request

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class InvalidRecordError(RequestError):
    """A published record failed validation."""


class UnauthenticatedError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    """The resource does not exist, or belongs to another tenant."""

    status = 404

    def __init__(self, resource_name: str) -> None:
        super().__init__("NOT_FOUND", f"No such {resource_name}.")


class ConflictError(RequestError):
    status = 409


class GoneError(RequestError):
    status = 410
