"""The configuration lease. After a poll, a worker's cached configuration is valid until the lease expires.

A lease must last longer than two consecutive polls, or the worker stalls. If DEFAULT_LEASE_SECONDS is too
short, the worker registers a longer duration in `lease_extensions`. The longer duration applies only to polls
that begin after the registration has committed. A configuration change commits first, and then reads the
registrations. So either a poll sees the change, or the change waits until that poll's lease has expired.
"""

import asyncio
from collections import deque
from time import monotonic

import structlog

from tidings.storage.pool import UNAVAILABLE_ERRORS, Db, Pool, fetch_text_rows, transaction

DEFAULT_LEASE_SECONDS = 0.25
MAX_LEASE_SECONDS = 8.0
REGISTRATION_TTL_SECONDS = 30
RENEWAL_INTERVAL_SECONDS = 5
# A worker stops using its registration this many seconds before the registration expires. So the worker's
# last lease ends while the registration is still valid.
EXPIRY_MARGIN_SECONDS = MAX_LEASE_SECONDS + 7
POLLS_PER_LEASE = 2.5
SAMPLE_COUNT = 4

log = structlog.get_logger()


def choose_lease_seconds(poll_seconds: float) -> float:
    """Double the default lease until it covers POLLS_PER_LEASE polls or reaches MAX_LEASE_SECONDS."""
    lease_seconds = DEFAULT_LEASE_SECONDS
    while lease_seconds < min(poll_seconds * POLLS_PER_LEASE, MAX_LEASE_SECONDS):
        lease_seconds *= 2
    return lease_seconds


async def wait_for_config_leases(db: Db) -> None:
    """Wait until every configuration lease that began before this call has expired."""
    started_at = monotonic()
    query = "select coalesce(max(duration_ms), 0) from lease_extensions where expires_at > now_ms()"
    try:
        [[duration_ms]] = await fetch_text_rows(db, query, timeout=MAX_LEASE_SECONDS)
        lease_seconds = max(int(duration_ms) / 1000, DEFAULT_LEASE_SECONDS)
    except UNAVAILABLE_ERRORS:  # the change is committed, so it must not be reported as failed
        lease_seconds = MAX_LEASE_SECONDS
    await asyncio.sleep(started_at + lease_seconds - monotonic())


class LeaseDuration:
    """One worker's lease duration, adapted to how long its polls take."""

    def __init__(self) -> None:
        self._poll_samples = deque([0.0] * SAMPLE_COUNT, maxlen=SAMPLE_COUNT)
        self._registered_seconds = DEFAULT_LEASE_SECONDS
        self._registered_at = float("-inf")  # the monotonic time at which the last registration began
        self._registration_requested = asyncio.Event()

    @property
    def poll_seconds(self) -> float:
        """The shortest of the last SAMPLE_COUNT poll durations, so that a single slow poll is ignored."""
        return min(self._poll_samples)

    def get_seconds(self, now: float) -> float:
        """Return the lease duration for a poll that begins at `now`."""
        is_registered = now < self._registered_at + REGISTRATION_TTL_SECONDS - EXPIRY_MARGIN_SECONDS
        return self._registered_seconds if is_registered else DEFAULT_LEASE_SECONDS

    def record_poll(self, poll_seconds: float) -> None:
        self._poll_samples.append(poll_seconds)
        now, required_seconds = monotonic(), choose_lease_seconds(self.poll_seconds)
        if required_seconds > self.get_seconds(now) or (
            required_seconds > DEFAULT_LEASE_SECONDS and now > self._registered_at + RENEWAL_INTERVAL_SECONDS
        ):
            self._registration_requested.set()

    def discard_registration(self) -> None:
        """Revert to the default lease. Call after a reconnect, since the database may have been restored."""
        self._registered_at = float("-inf")

    async def maintain_registration(self, pool: Pool) -> None:
        while True:
            await self._registration_requested.wait()
            try:
                await self._register(pool, choose_lease_seconds(self.poll_seconds))
            except UNAVAILABLE_ERRORS as error:
                log.warning("cannot register a longer lease in PostgreSQL", error=repr(error))
                await asyncio.sleep(1)
            self._registration_requested.clear()

    async def _register(self, pool: Pool, lease_seconds: float) -> None:
        started_at = monotonic()
        async with transaction(pool) as tx:
            await tx.execute(
                f"""insert into lease_extensions
                values ({lease_seconds * 1000:.0f}, now_ms() + {REGISTRATION_TTL_SECONDS * 1000})
                on conflict (duration_ms) do update
                set expires_at = greatest(lease_extensions.expires_at, excluded.expires_at)"""
            )
        if lease_seconds > self.get_seconds(monotonic()):
            log.warning(
                "PostgreSQL responds slowly, so configuration changes take longer",
                poll_ms=round(self.poll_seconds * 1000),
                lease_ms=round(lease_seconds * 1000),
            )
        self._registered_seconds, self._registered_at = lease_seconds, started_at
