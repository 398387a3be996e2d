"""Detects a consumer that has stopped receiving fetch responses."""

from collections.abc import Collection
from time import monotonic

from tidings.core.errors import UnavailableError
from tidings.core.offsets import Checkpoint

# A consumer that makes no progress for this long fails, so that it is recreated. aiokafka uses its bootstrap
# servers only at startup, so the old consumer may never reach Kafka again.
FETCH_STALL_TIMEOUT_SECONDS = 40.0


class FetchWatchdog:
    def __init__(self, stage_name: str) -> None:
        self._stage_name = stage_name
        self._progress: object = None
        self._progress_at = monotonic()

    def check_progress(self, checkpoints: Collection[Checkpoint] | None, is_waiting: bool) -> None:
        """Raise UnavailableError if no offset or watermark has advanced for FETCH_STALL_TIMEOUT_SECONDS.

        `checkpoints` is None until partitions are assigned. `is_waiting` is True if the stage may be waiting
        for something other than a fetch. The timer is reset if `is_waiting` is True, or if `checkpoints` is
        an empty collection.
        """
        progress = [(checkpoint.next_offset, checkpoint.watermark) for checkpoint in checkpoints or ()]
        if progress != self._progress or is_waiting or (checkpoints is not None and not checkpoints):
            self._progress, self._progress_at = progress, monotonic()
        elif monotonic() - self._progress_at > FETCH_STALL_TIMEOUT_SECONDS:
            raise UnavailableError(
                f"No fetch response from Kafka reached the {self._stage_name}"
                f" for {FETCH_STALL_TIMEOUT_SECONDS:.0f} s."
            )
