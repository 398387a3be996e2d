"""Reports each stage's lag and retention headroom.

The housekeeper runs this loop, because a stopped stage cannot report its own metrics.
"""

import asyncio

import structlog
from aiokafka.errors import KafkaError

from tidings.control.lag import get_headroom_seconds, get_stage_lag_seconds
from tidings.core import clock
from tidings.core.errors import TidingsError
from tidings.kafka.metadata import ClusterMetadata, fetch_cluster_metadata
from tidings.kafka.topology import STAGE_TOPICS
from tidings.runtime import Runtime
from tidings.storage import checkpoints
from tidings.tasks import run_until_first_completes
from tidings.telemetry import metrics

GAUGE_INTERVAL_SECONDS = 2
METADATA_INTERVAL_SECONDS = 30

log = structlog.get_logger()


async def run_lag_metrics_loop(runtime: Runtime) -> None:
    """Refresh the metadata and the gauges in separate loops, so that gauges update while Kafka is down."""
    metadata: ClusterMetadata | None = None

    async def refresh_metadata() -> None:
        nonlocal metadata
        while True:
            try:
                metadata = await fetch_cluster_metadata(runtime.settings)
            except (TidingsError, KafkaError, OSError) as error:
                log.warning("retention unknown", error=str(error))
            await asyncio.sleep(METADATA_INTERVAL_SECONDS)

    async def set_gauges() -> None:
        while True:
            for stage in STAGE_TOPICS:
                stage_checkpoints = await checkpoints.read_checkpoints(runtime.pool, stage)
                now = clock.get_time_ms()
                metrics.STAGE_LAG.labels(stage).set(get_stage_lag_seconds(stage_checkpoints, metadata, now))
                if metadata:
                    metrics.RETENTION_HEADROOM.labels(stage).set(
                        get_headroom_seconds(stage_checkpoints, metadata, now)
                    )
            await asyncio.sleep(GAUGE_INTERVAL_SECONDS)

    await run_until_first_completes(refresh_metadata(), set_gauges())
