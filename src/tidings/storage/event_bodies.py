"""The encoding of `events.body`: a zstd frame if compression reduces the size, otherwise plain JSON."""

from compression import zstd

COMPRESSION_LEVEL = 1
MAX_FRAME_HEADER_BYTES = 18

_FRAME_MAGIC = b"\x28\xb5\x2f\xfd"  # cannot be confused with JSON, which never starts with `(` (0x28)
_compressor = zstd.ZstdCompressor(COMPRESSION_LEVEL)


def encode_body(body: bytes) -> bytes:
    frame = _compressor.compress(body, _compressor.FLUSH_FRAME)
    return frame if len(frame) < len(body) else body


def decode_body(stored_body: bytes) -> bytes:
    return zstd.decompress(stored_body) if stored_body.startswith(_FRAME_MAGIC) else stored_body


def get_decoded_size(prefix: bytes, stored_size: int) -> int:
    """Return a body's decoded size. `prefix` is the first MAX_FRAME_HEADER_BYTES of the stored body."""
    if not prefix.startswith(_FRAME_MAGIC):
        return stored_size
    return zstd.get_frame_info(prefix).decompressed_size or stored_size


def is_same_body(first: bytes, second: bytes) -> bool:
    """Return True if two stored bodies decode to the same bytes. A corrupt frame matches nothing."""
    try:
        return decode_body(first) == decode_body(second)
    except zstd.ZstdError:
        return False
