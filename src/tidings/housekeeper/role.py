"""The housekeeper role, which runs the background jobs concurrently."""

from tidings.control import outbox_relay
from tidings.control.erasure import job as erasure_job
from tidings.control.erasure import marker_pruning
from tidings.control.installation import restore
from tidings.control.offsets import lag_metrics, orphaned_deliveries
from tidings.control.replay import job as replay_job
from tidings.housekeeper import delivery_metrics, retention
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.runtime import Runtime
from tidings.storage.availability import restart_on_retryable_error
from tidings.storage.config_cache import ConfigCache
from tidings.tasks import run_until_first_completes


async def run(runtime: Runtime) -> None:
    async with clients.open_producer(runtime.settings) as kafka_producer:
        producer = BufferedProducer(kafka_producer, runtime.settings)
        # This cache loads no tables. Its refresh loop only stops this process after a database restore, an
        # upgrade or an increase in the partition count.
        config_cache = ConfigCache(runtime.pool, runtime.settings.brand, [])
        loops = (
            lambda: outbox_relay.run_relay_loop(runtime, producer),
            lambda: replay_job.run_jobs(runtime.pool, runtime.settings.brand),
            lambda: erasure_job.run_erasure_loop(runtime),
            lambda: orphaned_deliveries.run_orphan_sweep_loop(runtime, producer),
            lambda: retention.run_retention_loop(runtime),
            lambda: marker_pruning.run_prune_loop(runtime),
            lambda: restore.run_prune_loop(runtime),
            lambda: lag_metrics.run_lag_metrics_loop(runtime),
            lambda: delivery_metrics.run_delivery_metrics_loop(runtime.pool),
        )
        await run_until_first_completes(
            runtime.stop.wait(),
            producer.run(),
            config_cache.run_refresh_loop(),
            *(restart_on_retryable_error(runtime.pool, run_loop) for run_loop in loops),
        )
