"""The child process of `schema_check`. It reads `[schema, example]` from stdin, and prints any problem."""

import json
import resource
import sys
from contextlib import suppress
from decimal import Decimal

import jsonschema_rs

MAX_CPU_SECONDS = 2
MAX_MEMORY_BYTES = 512 * 1024 * 1024


def _describe_error(error: jsonschema_rs.ValidationError) -> str:
    pointer = "".join(f"/{segment}" for segment in error.instance_path)
    return f"{f'at `{pointer}`, ' if pointer else ''}{error.message}"


def find_validation_error(schema: object, example: object) -> tuple[str, str] | None:
    """Return an error code and a message if `schema` is invalid, or if a non-null `example` violates it."""
    if not isinstance(schema, dict | bool):
        return "INVALID_SCHEMA", "`schema` must be a JSON Schema: an object or a boolean"
    try:
        validator = jsonschema_rs.validator_for(schema, offline=True)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            return (
                "INVALID_SCHEMA",
                f"`schema` may refer only to itself and to a standard draft: {error.message}",
            )
        return "INVALID_SCHEMA", f"`schema` is not a valid JSON Schema: {_describe_error(error)}"
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return "INVALID_SCHEMA", f"`schema` is not a valid JSON Schema: {error}"
    try:
        if example is not None:
            validator.validate(example)
    except jsonschema_rs.ValidationError as error:
        return "INVALID_EXAMPLE", f"`example` does not fit `schema`: {_describe_error(error)}"
    except ValueError as error:
        return "INVALID_EXAMPLE", f"`example` cannot be checked: {error}"
    return None


def main() -> None:
    cpu_seconds = MAX_CPU_SECONDS + round(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_DATA: MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for limit, value in limits.items():
        with suppress(ValueError, OSError):  # the inherited limit is lower, or macOS rejects it
            resource.setrlimit(limit, (value, value))
    print(json.dumps(find_validation_error(*json.loads(sys.stdin.buffer.read(), parse_float=Decimal))))


if __name__ == "__main__":
    main()
