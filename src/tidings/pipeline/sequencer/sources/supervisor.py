"""Keeps one worker running for each source, as the configuration and the sequencer's assignment change."""

import asyncio
from typing import TYPE_CHECKING

from tidings.pipeline.sequencer.sources.context import SourceContext

if TYPE_CHECKING:
    from tidings.pipeline.sequencer.sources.worker import SourceWorker


class SourceSupervisor:
    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._workers: dict[str, SourceWorker] = {}

    async def run(self) -> None:
        try:
            while True:
                await self._context.changed.wait()
                self._context.changed.clear()
                await self._reconcile_workers()
        finally:
            for worker in self._workers.values():
                worker.cancel()

    async def _reconcile_workers(self) -> None:
        outdated_names = [name for name, worker in self._workers.items() if worker.is_outdated()]
        await asyncio.gather(*(self._workers[name].stop() for name in outdated_names))
        for name in outdated_names:
            del self._workers[name]
        for name, source in self._context.get_sources().items():
            if name not in self._workers:
                # Imported here, so that an installation with no source does not load the decoders.
                from tidings.pipeline.sequencer.sources.worker import SourceWorker

                self._workers[name] = SourceWorker(source, self._context)

    async def stop(self) -> None:
        """Stop every worker after a last checkpoint."""
        self._context.set_assignment(None)
        await asyncio.gather(*(worker.stop() for worker in self._workers.values()))
