"""Caches the results of schema lookups, and rate-limits the lookups of unknown schema ids."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

from msgspec import Struct

from tidings.core.cache import TwoGenerationCache
from tidings.core.errors import UnavailableError
from tidings.registry.client import (
    RegistryClient,
    SchemaForbiddenError,
    SchemaNotFoundError,
    open_registry_client,
)
from tidings.registry.cursor import SchemaError
from tidings.registry.framing import is_guid, is_key_subject
from tidings.registry.schemas import BodyDecoder, compile_schema
from tidings.settings import Settings

SCHEMA_CACHE_BYTES = 16 * 1024 * 1024  # the total schema text in each of the cache's two generations
MIN_SCHEMA_WEIGHT_BYTES = 16 * 1024
FAILURE_CACHE_ENTRIES = 50_000
FAILURE_TTL_SECONDS = 60.0
# Failed lookups for record keys are cached longer, because such a failure does not reject the record.
KEY_FAILURE_TTL_SECONDS = 600.0
# A registry's replica may lag, so a "not found" response is confirmed by a second lookup after this delay.
# The delay also rate-limits unknown ids: at most 2 * LOOKUPS_PER_ROUND lookups run for each delay.
CONFIRMATION_DELAY_SECONDS = 1.0
LOOKUPS_PER_ROUND = 16
# The timeout of `load_results`. It is checked before each round (batch) of uncached lookups.
MAX_LOAD_SECONDS = 5.0


class Lookup(Struct, frozen=True, gc=False):
    schema_id: bytes
    # The record's topic if `schema_id` was read from the first bytes of the record's key, or else None.
    # Those bytes may be arbitrary binary data instead of a schema id.
    key_topic: str | None = None


class Failure(NamedTuple):
    reason: str
    # In monotonic seconds. `get_result` still returns an expired failure, until `load_results` replaces it.
    expires_at: float


class SchemaCache:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoders = TwoGenerationCache[Lookup, BodyDecoder](SCHEMA_CACHE_BYTES)
        self._failures = TwoGenerationCache[Lookup, Failure](FAILURE_CACHE_ENTRIES)
        # Topic -> (the number of failed lookups of key prefixes, the expiry time of that count).
        self._key_failures = TwoGenerationCache[str, tuple[int, float]](FAILURE_CACHE_ENTRIES)
        self._topics_with_key_schemas: set[str] = set()

    def get_result(self, lookup: Lookup) -> BodyDecoder | Failure | None:
        return self._decoders.get(lookup) or self._failures.get(lookup) or self._infer_key_failure(lookup)

    async def load_results(self, lookups: Iterable[Lookup]) -> None:
        """Cache a result for each of `lookups`, or raise `UnavailableError`.

        The results that were cached before an error are kept, so a retry loads only the remaining lookups.
        """
        started_at = monotonic()
        missing, expired = [], []
        for lookup in lookups:
            if (result := self.get_result(lookup)) is None:
                missing.append(lookup)
            elif isinstance(result, Failure) and result.expires_at <= started_at:
                expired.append(lookup)
        if not missing and not expired:
            return
        async with open_registry_client(self._settings) as client:
            while missing:
                if monotonic() - started_at > MAX_LOAD_SECONDS:
                    raise UnavailableError(f"{len(missing)} schema ids are still waiting for their lookup.")
                await self._run_round(client, missing[:LOOKUPS_PER_ROUND])
                missing = [item for item in missing[LOOKUPS_PER_ROUND:] if self.get_result(item) is None]
            await self._refresh_failures(client, expired[:LOOKUPS_PER_ROUND])

    async def _refresh_failures(self, client: RegistryClient, lookups: list[Lookup]) -> None:
        try:
            await self._run_round(client, lookups)
        except UnavailableError:
            if not all(lookup.key_topic for lookup in lookups):
                raise
            # Cache the failures again, so that a registry outage does not block records with binary keys.
            for lookup in lookups:
                self._store_failure(lookup, "the schema registry is unavailable")

    async def _run_round(self, client: RegistryClient, lookups: list[Lookup]) -> None:
        not_found = [lookup for lookup in lookups if await self._try_load_decoder(client, lookup)]
        if not_found:
            await asyncio.sleep(CONFIRMATION_DELAY_SECONDS)
        for lookup in not_found:
            if error := await self._try_load_decoder(client, lookup):
                self._store_failure(lookup, str(error))

    async def _try_load_decoder(self, client: RegistryClient, lookup: Lookup) -> SchemaNotFoundError | None:
        """Cache the decoder or failure of `lookup`, and return None.

        If the schema is not found, cache nothing and return the error, so that the caller can retry.
        """
        schema_id, key_topic = lookup.schema_id, lookup.key_topic
        try:
            if key_topic and not is_guid(schema_id):
                subjects = await client.fetch_subjects(schema_id)
                if not any(is_key_subject(subject, key_topic) for subject in subjects):
                    raise SchemaNotFoundError("it does not describe the topic's keys")
            schema = await client.fetch_schema(schema_id)
            decoder = await asyncio.to_thread(compile_schema, schema)
        except SchemaNotFoundError as error:
            return error
        except SchemaError as error:
            self._store_failure(lookup, str(error))
        except SchemaForbiddenError:
            if not key_topic:
                raise
            return SchemaNotFoundError("the login may not read it")
        else:
            self._decoders.put(lookup, decoder, max(schema.size, MIN_SCHEMA_WEIGHT_BYTES))
            if key_topic:
                self._topics_with_key_schemas.add(key_topic)
        return None

    def _store_failure(self, lookup: Lookup, reason: str) -> None:
        now = monotonic()
        expires_at = now + (KEY_FAILURE_TTL_SECONDS if lookup.key_topic else FAILURE_TTL_SECONDS)
        self._failures.put(lookup, Failure(reason, expires_at))
        if topic := lookup.key_topic:
            count, count_expires_at = self._key_failures.get(topic) or (0, now)
            self._key_failures.put(topic, (count + 1 if count_expires_at > now else 1, expires_at))

    def _infer_key_failure(self, lookup: Lookup) -> Failure | None:
        """Return a failure if the keys of `lookup.key_topic` appear to be binary, and None otherwise.

        The keys count as binary once LOOKUPS_PER_ROUND lookups of their prefixes fail and none has succeeded.
        """
        if lookup.key_topic is None or lookup.key_topic in self._topics_with_key_schemas:
            return None
        count, expires_at = self._key_failures.get(lookup.key_topic) or (0, 0.0)
        return Failure("the topic's keys are binary", expires_at) if count >= LOOKUPS_PER_ROUND else None
