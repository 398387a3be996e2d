"""Incremental decompression of Kafka's four codecs. aiokafka only decompresses a batch as a whole."""

import gzip
import io
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial

import cramjam

CHUNK_BYTES = 256 * 1024

_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16

# Bits of the FLG byte of an LZ4 frame.
_LZ4_INDEPENDENT_BLOCKS, _LZ4_BLOCK_CHECKSUM, _LZ4_CONTENT_SIZE = 0x20, 0x10, 0x08
_LZ4_UNCOMPRESSED_BLOCK = 1 << 31
_LZ4_WINDOW_BYTES = 64 * 1024
_LZ4_LINKED_FRAME_HEADER = bytes.fromhex("04224d18 40 70 df")  # linked 4 MiB blocks, no checksums
_LZ4_END_MARK = bytes(4)


def _read_gzip(payload: memoryview) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(payload)) as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _read_zstd(payload: memoryview) -> Iterator[bytes]:
    """Yield the decompressed frames of `payload`.

    This function does not use `ZstdFile`, which is three times slower on a small batch.
    """
    while payload:
        frame_size, decompressor = zstd.get_frame_size(payload), zstd.ZstdDecompressor()
        yield decompressor.decompress(payload[:frame_size], CHUNK_BYTES)
        while not (decompressor.eof or decompressor.needs_input):
            yield decompressor.decompress(b"", CHUNK_BYTES)
        payload = payload[frame_size:]


def _read_snappy(payload: memoryview) -> Iterator[memoryview]:
    """Yield the decompressed blocks of a Snappy payload, with or without xerial framing.

    librdkafka writes one raw block, which cannot be decompressed incrementally. The output is still bounded,
    because Snappy's compression ratio is at most 22:1.
    """
    if payload[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield memoryview(cramjam.snappy.decompress_raw(payload))
        return
    start = _XERIAL_HEADER_BYTES
    while start < len(payload):
        end = start + 4 + int.from_bytes(payload[start : start + 4])
        yield memoryview(cramjam.snappy.decompress_raw(payload[start + 4 : end]))
        start = end


def _read_lz4(payload: memoryview) -> Iterator[memoryview]:
    """Yield the decompressed blocks of an LZ4 frame.

    cramjam has no incremental reader, so this function wraps each block in a new frame and decompresses that
    frame. A linked block can refer to the previous 64 KiB of output, so the new frame starts with an
    uncompressed block that contains those bytes.
    """
    flags, window = payload[4], b""
    start = 15 if flags & _LZ4_CONTENT_SIZE else 7
    while size := int.from_bytes(payload[start : start + 4], "little"):
        end = start + 4 + (size & ~_LZ4_UNCOMPRESSED_BLOCK)
        window_block = window and (len(window) | _LZ4_UNCOMPRESSED_BLOCK).to_bytes(4, "little") + window
        frame = b"".join((_LZ4_LINKED_FRAME_HEADER, window_block, payload[start:end], _LZ4_END_MARK))
        output = memoryview(cramjam.lz4.decompress(frame))
        yield output[len(window) :]
        if not flags & _LZ4_INDEPENDENT_BLOCKS:
            window = bytes(output[-_LZ4_WINDOW_BYTES:])
        start = end + (4 if flags & _LZ4_BLOCK_CHECKSUM else 0)


# Indexed by the codec id in a batch's attributes.
_READERS: tuple[Callable[[memoryview], Iterator[bytes | memoryview]], ...] = (
    lambda payload: iter((payload,)),
    _read_gzip,
    _read_snappy,
    _read_lz4,
    _read_zstd,
)


def decompress_chunks(codec: int, payload: memoryview) -> Iterator[bytes]:
    """Yield the decompressed `payload` in non-empty chunks of at most CHUNK_BYTES."""
    for block in _READERS[codec](payload):
        for start in range(0, len(block), CHUNK_BYTES):
            yield bytes(block[start : start + CHUNK_BYTES])
