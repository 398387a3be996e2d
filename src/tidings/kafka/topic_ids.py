"""Version 10 of the Metadata request, which aiokafka lacks. It is the first that returns topic ids."""

from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

_STRING = CompactString("utf-8")
_UUID = Schema(("high", Int64), ("low", Int64))


def _build_array(*fields: tuple[str, Any]) -> CompactArray:
    return CompactArray(*fields, tagged_fields=())


class _MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _build_array(("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING))),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        (
            "topics",
            _build_array(
                ("error_code", Int16),
                ("topic", _STRING),
                ("topic_id", _UUID),
                ("is_internal", Boolean),
                (
                    "partitions",
                    _build_array(
                        ("error_code", Int16),
                        ("partition", Int32),
                        ("leader", Int32),
                        ("leader_epoch", Int32),
                        ("replicas", CompactArray(Int32)),
                        ("isr", CompactArray(Int32)),
                        ("offline_replicas", CompactArray(Int32)),
                    ),
                ),
                ("topic_authorized_operations", Int32),
            ),
        ),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _MetadataResponseV10
    SCHEMA = Schema(
        ("topics", _build_array(("topic_id", _UUID), ("topic", _STRING))),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class TopicMetadataRequest(Request[MetadataRequest_v4 | _MetadataRequestV10]):  # type: ignore[misc]
    """Requests one topic's metadata, without auto-creation. An older broker gets version 4."""

    API_KEY = 3

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def build(self, request_struct_class: type[RequestStruct]) -> RequestStruct:
        if request_struct_class is MetadataRequest_v4:
            return MetadataRequest_v4([self._topic], False)
        return _MetadataRequestV10([((0, 0), self._topic)], False, False, False)


def get_topic_id(topic_metadata: dict[str, Any]) -> str | None:
    """Return the topic id as hex, or None if `topic_metadata` has no id or an all-zero id."""
    halves = topic_metadata.get("topic_id", {}).values()
    return "".join(half.to_bytes(8, signed=True).hex() for half in halves) if any(halves) else None
