"""The fault kinds and their seeded schedule."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import product

import psutil

from tests.support.receiver import HANG
from tests.support.signals import get_server_processes, kill_processes, suspend_processes
from tests.support.waiting import wait_until
from tidings.supervisor import ROLES

STAGES = ("sequencer", "fanout", "sender", "projector")
KINDS = [
    *map("-".join, product(("kill", "stop", "freeze"), (*ROLES, "broker", "postgres"))),
    *(f"add-{role}" for role in STAGES),
    "fail-receiver",
    "hang-receiver",
]
STAGGER_SECONDS = 3.0  # the faults of one batch start within this time
# The range of durations, by action. Some freezes are shorter than the consumer session timeout and the
# request timeout, and some are longer than both.
DURATION_SECONDS = {
    "freeze": (2, 12),
    "add": (6, 10),
    "fail": (2, 8),
    "hang": (4, 12),
    "kill": (0, 4),
    "stop": (0, 2),
}


@dataclass(frozen=True)
class Fault:
    action: str
    target: str
    delay_seconds: float
    duration_seconds: float
    instance_index: int  # selects one of the target's instances

    @property
    def kind(self):
        return f"{self.action}-{self.target}"

    def select_instance(self, candidates):
        return candidates[self.instance_index % len(candidates)]


def match_kinds(patterns):
    return [kind for kind in KINDS if any(fnmatch(kind, pattern) for pattern in patterns)]


def plan_batches(seed, kinds, fault_count, overlap):
    """Yields batches of up to `overlap` faults with distinct targets. All kinds are about equally
    frequent."""
    generator, pending_kinds = random.Random(seed), []
    while fault_count:
        if len(pending_kinds) < len(kinds):
            pending_kinds += generator.sample(kinds, len(kinds))
        batch = {}
        for kind in list(pending_kinds):
            action, target = kind.split("-")
            if target not in batch and len(batch) < min(overlap, fault_count):
                delay_seconds, duration_seconds = (
                    generator.uniform(0, STAGGER_SECONDS),
                    generator.uniform(*DURATION_SECONDS[action]),
                )
                batch[target] = Fault(action, target, delay_seconds, duration_seconds, generator.randrange(6))
                pending_kinds.remove(kind)
        fault_count -= len(batch)
        yield list(batch.values())


@dataclass
class Targets:
    engine: object
    runs: list
    servers: object
    endpoints: list

    async def inject_fault(self, fault):
        await asyncio.sleep(fault.delay_seconds)
        if fault.target == "receiver":
            await self._disrupt_receiver(fault)
        elif fault.target == "broker":
            await self._disrupt_server(fault, fault.select_instance(self.servers.kafka.brokers))
        elif fault.target == "postgres":
            await self._disrupt_server(fault, self.servers.postgres)
        elif fault.action == "add":
            await self._add_worker(fault)
        else:
            await self._disrupt_worker(fault)

    async def _disrupt_receiver(self, fault):
        endpoint = fault.select_instance(
            [endpoint for endpoint in self.endpoints if not endpoint.is_always_healthy]
        )
        endpoint.response = HANG if fault.action == "hang" else fault.select_instance([500, 429, 503])
        await asyncio.sleep(fault.duration_seconds)
        endpoint.response = 200

    async def _disrupt_server(self, fault, server):
        if fault.action == "freeze":
            with suspend_processes(*get_server_processes(server)):
                return await asyncio.sleep(fault.duration_seconds)
        if fault.action == "kill":
            await kill_processes(*get_server_processes(server))
        await asyncio.to_thread(server.stop)
        await asyncio.sleep(fault.duration_seconds)
        return await asyncio.to_thread(server.start)

    async def _add_worker(self, fault):
        run = self.engine.spawn(fault.target)
        with suppress(AssertionError):  # it exits if a server is unavailable throughout its start-up
            await run.wait_until_ready()
        await asyncio.sleep(fault.duration_seconds / 2)
        await run.stop()

    async def _disrupt_worker(self, fault):
        """The worker's supervisor restarts it."""
        run = fault.select_instance(self.runs)
        [worker] = await wait_until(lambda: run.get_workers(fault.target))
        if fault.action == "freeze":
            with suspend_processes(worker):
                return await asyncio.sleep(fault.duration_seconds)
        with suppress(psutil.NoSuchProcess):
            worker.kill() if fault.action == "kill" else worker.terminate()
        return await wait_until(lambda: set(run.get_workers(fault.target)) - {worker})
