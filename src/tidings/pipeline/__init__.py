"""The stages that process a record: sequencer, fan-out, sender and projector."""
