"""The soak test: with a deep backlog and thousands of hanging receivers, memory must stay bounded and healthy
endpoints must keep receiving events.
"""

import asyncio
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from itertools import cycle, takewhile
from statistics import median

from tests.chaos.checker import CheckResult
from tests.chaos.harness import run_harness
from tests.chaos.receivers import create_unrecorded_endpoint
from tests.support.receiver import HANG
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.core.encryption import Keyring
from tidings.core.signing import Credentials, generate_secret
from tidings.storage import endpoints
from tidings.storage.config_cache import config_transaction
from tidings.tasks import run_until_first_completes

MAX_MEMORY_MB = 300
# The request timeout, which is how long a delivery would wait behind hanging requests.
MAX_LATENCY_SECONDS = 15
MAX_GROWTH_FACTOR = 1.15
FILL_RATE = 5000
FILL_TIMEOUT_SECONDS = 1200
ENDPOINTS_PER_PROJECT = 100  # hanging endpoints
OLD_ENDPOINT_COUNT = 8
NEW_ENDPOINT_INTERVAL_SECONDS = 10


class SenderMonitor:
    """Samples each sender process's memory and sockets."""

    def __init__(self, runs):
        self._runs = runs
        self.samples = defaultdict(list)  # pid -> (time, MB, sockets)

    async def collect_samples(self):
        while True:
            for sender in (worker for run in self._runs for worker in run.get_workers("sender")):
                sample = time.monotonic(), sender.memory_info().rss / 1e6, sender.num_fds()
                self.samples[sender.pid].append(sample)
            await asyncio.sleep(0.5)


class HealthyEndpoints:
    """Endpoints that respond immediately, and the delivery latency of each of their events."""

    def __init__(self, engine):
        self._engine, self._pending = engine, {}
        self.tenants, self.latencies = [], []

    def _handle_request(self, request):
        if (published_at := self._pending.pop(request.json["data"], None)) is not None:
            self.latencies.append(time.monotonic() - published_at)
        return 200

    async def add_endpoint(self):
        self.tenants.append(tenant := await self._engine.create_tenant())
        await tenant.create_message_endpoint(
            create_unrecorded_endpoint(self._engine.receiver, self._handle_request)
        )
        return tenant

    def build_tracked_message(self, tenant):
        self._pending[name := make_unique_id("e")] = time.monotonic()
        return tenant.build_message(data=name)

    def count_pending(self):
        return len(self._pending)


async def _create_hanging_projects(engine, mock_endpoint, count):
    """Inserts `count` endpoints in one transaction, since the API would need minutes."""
    tenant, keyring = await engine.create_tenant(), Keyring(engine.settings.decode_master_keys())
    projects = [make_unique_id("prj") for _ in range(-(-count // ENDPOINTS_PER_PROJECT))]
    body = {"organizationId": tenant.organization}
    await asyncio.gather(
        *(engine.operator.put(f"/admin/v1/projects/{project}", body) for project in projects)
    )
    async with config_transaction(engine.db) as tx:
        for n in range(count):
            internal_id, owner = str(uuid.uuid4()), f"project:{projects[n // ENDPOINTS_PER_PROJECT]}"
            columns = {
                "kind": "messages",
                "owner": owner,
                "url": mock_endpoint.url,
                "origin": mock_endpoint.origin,
            }
            await endpoints.insert_endpoint(
                tx,
                internal_id=internal_id,
                id=internal_id,
                encrypted_credentials=keyring.encrypt_credentials(
                    Credentials(generate_secret()), internal_id
                ),
                **columns,
            )
    return [tenant.build_message(projectId=project) for project in projects]


class Soak:
    def __init__(self, options, engine, print_line):
        self._options, self._engine, self._say = options, engine, print_line
        self.old, self.new = HealthyEndpoints(engine), HealthyEndpoints(engine)
        self.mixed_from = self.mixed_until = 0.0

    async def _count_backlog(self):
        return await self._engine.db.fetchval("select count(*) from backlog")

    async def _fill_backlog(self):
        engine, tenant, target_count = (
            self._engine,
            await self._engine.create_tenant(),
            self._options.waiting,
        )
        await tenant.create_message_endpoint(
            create_unrecorded_endpoint(engine.receiver, HANG, own_origin=True)
        )
        for published_count in range(0, target_count, 1000):
            batch = [tenant.build_message(data={"note": "x" * 300})] * min(
                1000, target_count - published_count
            )
            await asyncio.gather(engine.publish("messages", *batch), asyncio.sleep(1000 / FILL_RATE))

        async def is_backlog_full():
            return await self._count_backlog() >= target_count

        await wait_until(is_backlog_full, FILL_TIMEOUT_SECONDS, interval=2)
        self._say(f"{await self._count_backlog():,} deliveries wait for one hanging endpoint.")

    async def _start_hanging(self):
        """Half of the endpoints have responded before, and half have had no request. Returns a message for
        each project.
        """
        engine, responses = self._engine, []
        # On a separate port, or the healthy endpoints would wait behind them in the accept queue.
        mock_endpoint = create_unrecorded_endpoint(
            engine.receiver, lambda request: responses.append(1) or 200, own_origin=True
        )
        messages = await _create_hanging_projects(engine, mock_endpoint, self._options.hanging_count)
        await engine.publish("messages", *(warm_up_messages := messages[: len(messages) // 2]))
        await wait_until(
            lambda: len(responses) >= len(warm_up_messages) * ENDPOINTS_PER_PROJECT, FILL_TIMEOUT_SECONDS
        )
        mock_endpoint.default_response = HANG
        return messages

    async def _publish_mixed_load(self, hanging):
        await self._engine.publish("messages", *hanging)
        tenants = cycle(self.old.tenants)
        for message in takewhile(lambda _: time.monotonic() < self.mixed_until, cycle(hanging)):
            healthy = [self.old.build_tracked_message(next(tenants)) for _ in range(self._options.rate)]
            await asyncio.gather(self._engine.publish("messages", message, *healthy), asyncio.sleep(1))

    async def _add_new_endpoints(self):
        while time.monotonic() < self.mixed_until:
            await self._engine.publish(
                "messages", self.new.build_tracked_message(await self.new.add_endpoint())
            )
            await asyncio.sleep(NEW_ENDPOINT_INTERVAL_SECONDS)

    async def execute(self):
        await self._fill_backlog()
        for _ in range(OLD_ENDPOINT_COUNT):
            await self._engine.publish(
                "messages", self.old.build_tracked_message(await self.old.add_endpoint())
            )
        hanging = await self._start_hanging()
        self._say(
            f"{self._options.hanging_count:,} more endpoints hang, for {self._options.minutes:g} minutes."
        )
        self.mixed_from = time.monotonic()
        self.mixed_until = self.mixed_from + self._options.minutes * 60
        await asyncio.gather(self._publish_mixed_load(hanging), self._add_new_endpoints())
        with suppress(AssertionError):  # undelivered events are reported as violations
            await wait_until(
                lambda: not self.old.count_pending() and not self.new.count_pending(), 2 * MAX_LATENCY_SECONDS
            )
        self._say(f"{await self._count_backlog():,} deliveries wait in all.\n")


def _check_senders(check_result, soak, senders, print_line):
    quarter_seconds = (soak.mixed_until - soak.mixed_from) / 4
    oversized_pids, growing_pids = [], []
    for pid, samples in senders.samples.items():
        peak = max(megabytes for _, megabytes, _ in samples)
        quarters = [
            [sample for sample in samples if (sample[0] - soak.mixed_from) // quarter_seconds == n]
            for n in range(4)
        ]
        memory = [round(max((sample[1] for sample in part), default=0)) for part in quarters]
        sockets = [max((sample[2] for sample in part), default=0) for part in quarters]
        print_line(
            f"sender {pid}: peak {peak:.0f} MB; maximum in each quarter: {memory} MB, {sockets} sockets"
        )
        oversized_pids += [pid] * (peak >= MAX_MEMORY_MB)
        growing_pids += [pid] * any(
            peaks[3] > MAX_GROWTH_FACTOR * max(peaks[:2]) for peaks in (memory, sockets)
        )
    check_result.record_violations(f"each sender stayed under {MAX_MEMORY_MB} MB", oversized_pids)
    check_result.record_violations("memory and sockets are flat", growing_pids)
    check_result.record_violations("no sender restarted", list(senders.samples)[2:])


async def run_scenario(options, print_line=print):
    async with run_harness(1, options.log, message_retry_delays=None) as (engine, runs, _):
        soak, senders = Soak(options, engine, print_line), SenderMonitor(runs)
        await run_until_first_completes(soak.execute(), senders.collect_samples())
    check_result = CheckResult()
    _check_senders(check_result, soak, senders, print_line)
    for age, healthy in ("old", soak.old), ("new", soak.new):
        latencies = healthy.latencies or [float("inf")]
        print_line(
            f"{age} healthy endpoints: {len(healthy.latencies):,} events arrived"
            f" and {healthy.count_pending()} did not;"
            f" median {median(latencies):.2f} s, slowest {max(latencies):.2f} s"
        )
        late = [latency for latency in latencies if latency >= MAX_LATENCY_SECONDS] + [
            "never"
        ] * healthy.count_pending()
        check_result.record_violations(
            f"{age} healthy endpoints got each event within {MAX_LATENCY_SECONDS} s", late
        )
    print_line("\n" + "\n".join(check_result.format_lines()))
    return check_result
