"""Publishes at a constant rate while injecting batches of faults, and then checks the invariants."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from time import monotonic

from tests.chaos import checker, faults, sources
from tests.chaos.harness import run_harness
from tests.chaos.load import Load
from tests.chaos.polling import Pollers
from tests.chaos.receivers import Receivers
from tests.support.waiting import wait_until
from tidings.tasks import run_until_first_completes

RETRY_DELAYS = ",".join(["2"] * 200)  # enough retries that no receiver fault exhausts them
# Records published after a batch of faults, whose delivery shows that every partition has caught up.
SAMPLE_SIZE = 200
CATCH_UP_TIMEOUT_SECONDS = 120  # a run that has not caught up by then is checked as it is


@dataclass
class BatchResult:
    kinds: list
    resume_seconds: float  # from the end of the last outage until every healthy endpoint had a new event
    catch_up_seconds: float  # from the same time until the records published after it had arrived
    duplicate_count: int
    duplicated_ms: float  # the length of the sending interval that was duplicated


async def _try_wait_until(condition, timeout=CATCH_UP_TIMEOUT_SECONDS):
    with suppress(AssertionError):
        return await wait_until(condition, timeout, interval=0.1)
    return False


class Chaos:
    def __init__(self, options, engine, runs, servers, receivers, source_topics):
        self.batches = []
        self.load = Load(
            engine, receivers.endpoints, [run.base_url for run in runs], options.seed, source_topics
        )
        self.pollers = Pollers(engine, receivers.endpoints, self.load, [run.base_url for run in runs])
        self._options, self._engine, self._receivers = options, engine, receivers
        self._targets = faults.Targets(engine, runs, servers, receivers.endpoints)
        self._healthy_endpoints = [endpoint for endpoint in receivers.endpoints if endpoint.is_always_healthy]

    async def _wait_for_recovery(self):
        """Returns the seconds until delivery resumed, and the seconds until it caught up."""
        started_at = monotonic()
        published = self.load.published
        first_index = len(published)
        names = {endpoint.name for endpoint in self._healthy_endpoints}
        accepted_at = self._receivers.accepted_at
        # Audit records are too infrequent for a gap between them to indicate an outage.
        busy_endpoints = [endpoint for endpoint in self._healthy_endpoints if endpoint.kind != "audit"]
        await _try_wait_until(
            lambda: all(endpoint.last_new_event_at > started_at for endpoint in busy_endpoints)
        )
        resume_seconds = monotonic() - started_at
        await _try_wait_until(lambda: len(published) >= first_index + SAMPLE_SIZE)
        sample = [
            expected
            for expected in published[first_index : first_index + SAMPLE_SIZE]
            if expected.endpoint in names
        ]
        await _try_wait_until(lambda: all(expected in accepted_at for expected in sample))
        return resume_seconds, monotonic() - started_at

    async def _inject_batch(self, batch):
        previous_duplicate_count = len(self._receivers.duplicates)
        tasks = {fault: asyncio.ensure_future(self._targets.inject_fault(fault)) for fault in batch}
        # Recovery is timed from the end of the outages, even if other faults are still active.
        outages = [task for fault, task in tasks.items() if fault.action in ("kill", "stop", "freeze")]
        await asyncio.gather(*outages or tasks.values())
        resume_seconds, catch_up_seconds = await self._wait_for_recovery()
        await asyncio.gather(*tasks.values())
        if len(outages) < len(batch):
            await self._wait_for_recovery()  # so that this batch's duplicates are not attributed to the next
        duplicates = self._receivers.duplicates[previous_duplicate_count:]
        duplicated_ms = (max(duplicates) - min(duplicates)) * 1000 if duplicates else 0
        return BatchResult(
            [fault.kind for fault in batch], resume_seconds, catch_up_seconds, len(duplicates), duplicated_ms
        )

    async def _is_history_current(self, at):
        delivered, pending = await self._engine.db.fetchrow(
            "select count(*) filter (where state = 'delivered'), count(*) filter (where state = 'pending')"
            " from deliveries"
        )
        lagging_count = await self._engine.db.fetchval(
            "select count(*) from checkpoints where stage = 'projector' and watermark < $1", at
        )
        return delivered >= len(self._receivers.accepted_at) and not pending and not lagging_count

    async def _wait_for_completion(self):
        load, accepted_at = self.load, self._receivers.accepted_at
        load.rate = 0
        await _try_wait_until(lambda: not load.unacknowledged and len(accepted_at) >= len(load.published))
        # The faults may have broken the checker's own connections.
        await self._engine.db.expire_connections()
        now = await self._engine.db.fetchval("select now_ms()")
        with suppress(AssertionError):
            await wait_until(lambda: self._is_history_current(now), CATCH_UP_TIMEOUT_SECONDS, interval=1)
        await self.pollers.wait_until_caught_up()

    async def execute(self, print_line):
        options, load = self._options, self.load
        started_at = monotonic()
        load.rate = options.rate
        await self._wait_for_recovery()
        for planned_faults in faults.plan_batches(
            options.seed, options.kinds, options.faults, options.overlap
        ):
            self.batches.append(batch := await self._inject_batch(planned_faults))
            print_line(
                f"{monotonic() - started_at:5.0f} s {len(load.acknowledged):>9,} events"
                f"  resumed {batch.resume_seconds:4.1f} s  caught up {batch.catch_up_seconds:4.1f} s"
                f"  {batch.duplicate_count:>4} duplicates  {' '.join(batch.kinds)}"
            )
            if batch.catch_up_seconds >= CATCH_UP_TIMEOUT_SECONDS:
                break
        else:
            await _try_wait_until(
                lambda: len(load.published) >= options.events,
                options.events / load.rate + CATCH_UP_TIMEOUT_SECONDS,
            )
        await self._wait_for_completion()


def _find_crashes(log):
    lines = (json.loads(line) for line in log.splitlines() if '"crashed"' in line)
    return [f"{line['role']}: {line['exception'].splitlines()[-1]}" for line in lines]


def _print_report(chaos, check_result, print_line):
    by_kind = defaultdict(list)
    for batch in chaos.batches:
        for kind in batch.kinds:
            by_kind[kind].append(batch)
    print_line("\nEach pair is the median and the maximum over the batches that included that kind of fault.")
    print_line(
        f"{'':20}{'faults':>6}{'resumed, s':>16}{'caught up, s':>16}{'duplicates':>16}{'duplicated, ms':>16}"
    )
    for kind, batches in sorted(by_kind.items()):
        cells = ""
        for name, digits in (
            ("resume_seconds", 1),
            ("catch_up_seconds", 1),
            ("duplicate_count", 0),
            ("duplicated_ms", 0),
        ):
            values = [getattr(batch, name) for batch in batches]
            cells += f"{median(values):9.{digits}f}{max(values):7.{digits}f}"
        print_line(f"{kind:20}{len(batches):6}{cells}")
    print_line(
        f"\n{sum(len(batch.kinds) for batch in chaos.batches)} faults,"
        f" {len(chaos.load.acknowledged):,} events,"
        f" {sum(batch.duplicate_count for batch in chaos.batches):,} duplicates,"
        f" {check_result.failed_attempts:,} attempts that receivers failed."
    )
    print_line(f"{check_result.created_count:,} deliveries created; in history {check_result.states}.\n")
    print_line("\n".join(check_result.format_lines()))


async def run_scenario(options, print_line=print):
    delays = {f"{kind}_retry_delays": RETRY_DELAYS for kind in ("payment", "audit", "message")}
    async with run_harness(options.brokers, options.log, **delays) as (engine, runs, servers):
        receivers = Receivers()
        await receivers.create_endpoints(engine)
        source_topics = await sources.create_sources(engine, options.brokers)
        chaos = Chaos(options, engine, runs, servers, receivers, source_topics)
        await run_until_first_completes(
            chaos.execute(print_line),
            chaos.load.run(),
            chaos.pollers.run(),
            receivers.monitor_overload(engine.receiver),
        )
        check_result = await checker.check_invariants(engine, chaos.load, receivers)
        chaos.pollers.check_invariants(check_result)
        await sources.check_invariants(check_result, engine)
        check_result.record_violations(
            "Kafka acknowledged every record", set(chaos.load.published) - chaos.load.acknowledged
        )
        check_result.record_violations(
            "no `tidings run` exited with an error", (run.base_url for run in runs if run.process.poll())
        )
        check_result.record_violations("no process crashed on a bug", _find_crashes(engine.read_log()))
    check_result.record_violations(
        f"delivery resumed within {options.resume_limit:g} s",
        (batch for batch in chaos.batches if batch.resume_seconds > options.resume_limit),
    )
    check_result.record_violations(
        "delivery caught up",
        (batch for batch in chaos.batches if batch.catch_up_seconds >= CATCH_UP_TIMEOUT_SECONDS),
    )
    _print_report(chaos, check_result, print_line)
    ordered_count = sum(endpoint.order_checker.acknowledged_count for endpoint in receivers.endpoints)
    batched_count = sum(size * count for size, count in receivers.batch_sizes.items())
    print_line(
        f"\nOrdered endpoints acknowledged {ordered_count:,} events."
        f" {receivers.batch_sizes.total():,} batches carried {batched_count:,}."
    )
    if overloaded_seconds := sum(end - start for start, end in receivers.overloaded_intervals) / 1000:
        print_line(
            f"\nThe receivers were overloaded for {overloaded_seconds:.0f} s. Timeouts then are excluded."
        )
    return check_result
