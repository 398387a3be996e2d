"""Runs one source, with its own Kafka clients. After an error, only that source restarts."""

import asyncio
from contextlib import suppress
from time import monotonic

import structlog
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from tidings.core.errors import CheckpointOutOfRangeError, ConfigurationError, FencedError, TidingsError
from tidings.core.sources import HELD_MESSAGE, Source, TopicMetadata
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.source_topics import describe_topic, open_source_consumer
from tidings.kafka.topology import load_topics
from tidings.pipeline.runner import Runner
from tidings.pipeline.sequencer.sources.context import SourceContext
from tidings.pipeline.sequencer.sources.reporter import SourceReporter
from tidings.pipeline.sequencer.sources.stage import SourceStage
from tidings.storage.availability import RETRYABLE_ERRORS
from tidings.storage.pool import UNAVAILABLE_ERRORS
from tidings.storage.sources import REPORT_INTERVAL_SECONDS
from tidings.tasks import run_until_first_completes, wait_for_event

MIN_RESTART_DELAY_SECONDS = 0.5
MAX_RESTART_DELAY_SECONDS = 8.0
STOP_TIMEOUT_SECONDS = 5.0
FETCH_MAX_WAIT_MS = 1000

log = structlog.get_logger()


class SourceWorker:
    """The constructor starts a task that reads `source`."""

    def __init__(self, source: Source, context: SourceContext) -> None:
        self._source, self._context, self._ownership = source, context, context.get_ownership()
        self._reporter = SourceReporter(source, context.create_pool_view())
        # Until the partition count is known, the owner of partition 0 reports any error.
        self._reporter.set_partitions(self._ownership.select_partitions(source, 1))
        self._stop = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def is_outdated(self) -> bool:
        current_source = self._context.get_sources().get(self._source.name)
        return current_source != self._source or self._context.get_ownership() != self._ownership

    async def stop(self) -> None:
        """Let the task commit a final checkpoint and exit. Cancel it after STOP_TIMEOUT_SECONDS."""
        self._stop.set()
        await asyncio.wait([self._task], timeout=STOP_TIMEOUT_SECONDS)
        self.cancel()
        await asyncio.wait([self._task])

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        await run_until_first_completes(self._run_restart_loop(), self._reporter.run())

    async def _run_restart_loop(self) -> None:
        delay_seconds = MIN_RESTART_DELAY_SECONDS
        while not self._stop.is_set():
            started_at = monotonic()
            try:
                await self._read_topic()
            except (FencedError, CheckpointOutOfRangeError) as error:  # a restart resolves both errors
                log.info("source restarts", source=self._source.name, cause=type(error).__name__)
            except TidingsError as error:
                self._reporter.set_error(str(error))
            except (KafkaError, *UNAVAILABLE_ERRORS, *RETRYABLE_ERRORS) as error:
                self._reporter.set_error(f"Kafka or PostgreSQL does not answer: {error!r}")
            except Exception:
                log.exception("crashed", source=self._source.name)
                self._reporter.set_error("An internal error occurred. The sequencer's log has the details.")
            if monotonic() - started_at > REPORT_INTERVAL_SECONDS:
                delay_seconds = MIN_RESTART_DELAY_SECONDS
            await wait_for_event(self._stop, delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RESTART_DELAY_SECONDS)

    def _check_source(self) -> None:
        source, settings = self._source, self._context.runtime.settings
        if source.held:
            raise ConfigurationError(HELD_MESSAGE)
        if any(source.topic == clients.get_topic_name(settings, name) for name in load_topics()):
            raise ConfigurationError(f"A source cannot read {source.topic}, which is a topic of Tidings.")

    async def _read_topic(self) -> None:
        """Read until the worker is stopped, or until the topic is recreated or gains partitions."""
        self._check_source()
        source, runtime = self._source, self._context.runtime
        async with open_source_consumer(runtime.settings, fetch_max_wait_ms=FETCH_MAX_WAIT_MS) as consumer:
            metadata = await describe_topic(consumer, source.topic)
            partitions = self._ownership.select_partitions(source, metadata.partition_count)
            self._reporter.set_partitions(partitions)
            if not partitions:
                self._reporter.set_error(None)
                await run_until_first_completes(self._monitor_topic(consumer, metadata), self._stop.wait())
                return
            async with clients.open_producer(runtime.settings) as client:
                producer = BufferedProducer(client, runtime.settings)
                stage = SourceStage(
                    source, self._context, self._ownership, metadata, consumer, producer, self._reporter
                )
                stop_runner = asyncio.Event()

                async def stop_runner_when_done() -> None:
                    await run_until_first_completes(
                        self._monitor_topic(consumer, metadata, stage), self._stop.wait()
                    )
                    stop_runner.set()
                    await asyncio.Future()  # block, so that the runner can commit its final checkpoint

                await run_until_first_completes(
                    Runner(stage, consumer, self._context.create_pool_view(), runtime.settings).run(
                        stop_runner
                    ),
                    producer.run(),
                    stop_runner_when_done(),
                )

    async def _monitor_topic(
        self, consumer: AIOKafkaConsumer, metadata: TopicMetadata, stage: SourceStage | None = None
    ) -> None:
        """Report the lag of `stage`, and return when the topic no longer matches `metadata`."""
        while True:
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)
            with suppress(KafkaError):  # the runner's watchdog detects a prolonged outage
                if await describe_topic(consumer, self._source.topic) != metadata:
                    return
                if stage:
                    await stage.report_lag()
