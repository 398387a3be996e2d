"""Builds records with Confluent's serializers, and Protobuf classes with protoc."""

import json
import tempfile
from pathlib import Path

import grpc_tools
from aiokafka import ConsumerRecord
from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.type import money_pb2
from grpc_tools import protoc


def compile_proto(text, imports=None):
    """Returns a function from a full message name to its class. `imports` has the text of files by name."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file_name, file_text in {"root.proto": text, **(imports or {})}.items():
            (directory / file_name).parent.mkdir(exist_ok=True)
            (directory / file_name).write_text(file_text)
        known_files = descriptor_pb2.FileDescriptorSet()
        for module in decimal_pb2, money_pb2:
            known_files.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
        (directory / "input").write_bytes(known_files.SerializeToString())
        arguments = [
            f"--proto_path={directory}",
            f"--proto_path={Path(grpc_tools.__file__).parent / '_proto'}",
            f"--descriptor_set_in={directory / 'input'}",
            f"--descriptor_set_out={directory / 'output'}",
        ]
        assert protoc.main(["protoc", *arguments, "--include_imports", "root.proto"]) == 0
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString((directory / "output").read_bytes()).file:
            pool.Add(file)
    return lambda full_name: message_factory.GetMessageClass(pool.FindMessageTypeByName(full_name))


def create_serializer(registry_url, schema_type, schema, *, uses_header=False, **config):
    """Returns `serialize(topic, datum, headers=None, is_key=False)`, which registers `schema` on first use.

    For AVRO and JSON, `schema` is a JSON value or Confluent's `Schema`. For PROTOBUF it is a message class,
    and `datum` is an instance or a dict of its fields. With `uses_header`, the id is appended to `headers`.
    """
    client = SchemaRegistryClient({"url": registry_url})
    config = {name.replace("_", "."): value for name, value in config.items()}
    config["subject.name.strategy"] = topic_subject_name_strategy
    if uses_header:
        config["schema.id.serializer"] = header_schema_id_serializer
    text = json.dumps(schema) if isinstance(schema, dict | list | str) else schema
    if schema_type == "PROTOBUF":
        serializer = ProtobufSerializer(schema, client, config)
    elif schema_type == "AVRO":
        serializer = AvroSerializer(client, text, conf=config)
    else:
        serializer = JSONSerializer(text, client, conf=config)

    def serialize(topic, datum, headers=None, is_key=False):
        if schema_type == "PROTOBUF" and isinstance(datum, dict):
            datum = schema(**datum)
        field = MessageField.KEY if is_key else MessageField.VALUE
        return serializer(datum, SerializationContext(topic, field, headers))

    return serialize


def create_flat_serializer(registry_url, schema_type, example):
    """As `create_serializer`, for the schema of `example`: a dict of str, int, float and bool values."""
    if schema_type == "PROTOBUF":
        types = {str: "string", int: "int64", float: "double", bool: "bool"}
        fields = (f"{types[type(v)]} {name} = {n};" for n, (name, v) in enumerate(example.items(), start=1))
        schema = compile_proto(f'syntax = "proto3"; message Row {{ {" ".join(fields)} }}')("Row")
    else:
        types = {str: "string", int: "long", float: "double", bool: "boolean"}
        fields = [{"name": name, "type": types[type(value)]} for name, value in example.items()]
        schema = {"type": "record", "name": "Row", "fields": fields}
    return create_serializer(registry_url, schema_type, schema)


def build_consumer_record(value, key=None, headers=(), topic="orders"):
    sizes = (-1 if part is None else len(part) for part in (key, value))
    return ConsumerRecord(topic, 3, 7, 1_800_000_000_000, 0, key, value, None, *sizes, tuple(headers))
