"""Decodes Protobuf. The modules of this package need the `protobuf` extra."""
