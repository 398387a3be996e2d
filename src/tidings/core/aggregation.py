"""Packs items into JSON arrays. Each array becomes one Kafka record in an internal topic."""

from collections.abc import Iterator

MAX_AGGREGATED_RECORD_BYTES = 128 * 1024


def aggregate_items(items: list[bytes], weights: list[int]) -> Iterator[bytes]:
    """Yield JSON arrays of `items`. `weights[i]` is the size in bytes that is counted for `items[i]`.

    Items are added to an array until the array's total weight reaches or exceeds MAX_AGGREGATED_RECORD_BYTES.
    """
    start = size_bytes = 0
    for end, weight in enumerate(weights, 1):
        size_bytes += weight
        if size_bytes >= MAX_AGGREGATED_RECORD_BYTES or end == len(items):
            yield b"[%b]" % b",".join(items[start:end])
            start, size_bytes = end, 0
