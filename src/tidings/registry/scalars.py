"""Formats the scalar types that JSON lacks. Avro, Protobuf and Kafka Connect share these representations."""

import math
import struct
from datetime import datetime, timedelta

from msgspec import Raw

from tidings.registry.cursor import PayloadError

MAX_DECIMAL_BYTES = 1024  # about 2,460 digits; conversion to decimal takes quadratic time
MAX_PLAIN_SCALE = 100  # a decimal with a higher scale is written with an exponent, to limit leading zeros

FLOAT32 = struct.Struct("<f")
_MAX_FLOAT32 = 3.4028234663852886e38
_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001


def format_decimal(unscaled_bytes: bytes, scale: int) -> Raw:
    """Return the JSON number `unscaled * 10**-scale`. `unscaled_bytes` is big-endian two's complement."""
    if len(unscaled_bytes) > MAX_DECIMAL_BYTES:
        raise PayloadError(f"a decimal is longer than {MAX_DECIMAL_BYTES} bytes")
    unscaled = int.from_bytes(unscaled_bytes, signed=True)
    if not 0 < scale <= MAX_PLAIN_SCALE:
        return Raw(b"%dE%+d" % (unscaled, -scale) if scale else b"%d" % unscaled)
    digits = b"%0*d" % (scale + 1, abs(unscaled))
    return Raw(b"%b%b.%b" % (b"-" if unscaled < 0 else b"", digits[:-scale], digits[-scale:]))


def format_double(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def format_float(number: float) -> float | str:
    """Return a short decimal that rounds to the 32-bit `number`: 0.1, not 0.10000000149011612."""
    for digit_count in 6, 7, 8, 9:
        rounded = float(f"{number:.{digit_count}g}")
        if abs(rounded) <= _MAX_FLOAT32 and FLOAT32.unpack(FLOAT32.pack(rounded))[0] == number:
            return rounded
    return format_double(number)


def format_timestamp(ticks: int, fraction_digits: int, suffix: str = "Z") -> str | int:
    """Return RFC 3339 text for `ticks` since the Unix epoch. One tick is `10**-fraction_digits` seconds.

    Returns `ticks` unchanged if the time is outside the years 1 to 9999. Databases use such times to
    represent infinity.
    """
    seconds, fraction = divmod(ticks, 10**fraction_digits)
    try:
        text = (_EPOCH + timedelta(0, seconds)).isoformat()
    except OverflowError:
        return ticks
    return f"{text}.{fraction:0{fraction_digits}}{suffix}" if fraction_digits else text + suffix


def format_date(days: int) -> str | int:
    timestamp = format_timestamp(days * 86400, 0)
    return timestamp[:10] if isinstance(timestamp, str) else days


def format_time(ticks: int, fraction_digits: int) -> str | int:
    """Return `HH:MM:SS.fff` for `ticks` since midnight, or `ticks` if they are not within one day."""
    if not 0 <= ticks < 86400 * 10**fraction_digits:
        return ticks
    return str(format_timestamp(ticks, fraction_digits, ""))[11:]
