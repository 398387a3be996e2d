"""A released record id is free for exactly the later records, in whatever order partitions are read."""

import json
import random

from tests.support.simulated_log import PARTITION_COUNT, PROJECT, SimulatedLog
from tests.support.unique_key_table import UniqueKeyTable
from tidings.core.key_releases import KeyRelease, encode_release_batch, find_last_release, parse_release_batch
from tidings.core.records import RecordOrigin
from tidings.core.unique_keys import UniqueKeyTransaction


def publish_message(log, record_id, partition):
    return log.publish(
        json.dumps({"projectId": PROJECT, "type": "a", "data": 1, "id": record_id}).encode(), partition
    )


def test_each_retraction_frees_an_id_once_across_crashes_and_restores():
    for seed in range(100):
        rng = random.Random(seed)
        log, events, partitions, retracted = SimulatedLog(rng, "messages"), {}, {}, []
        for _ in range(40):
            record_id = rng.choice("abc")
            match rng.randrange(8):
                case 0:
                    log.take_backup()
                case 1 | 2 as fault:
                    log.crash(restore=fault == 2)
                case 3 if record_id in events:
                    retracted.append(events.pop(record_id))
                    log.retract_message(retracted[-1])
                case 4 if retracted:
                    log.retract_message(rng.choice(retracted))
                case _ if record_id in events:
                    assert publish_message(log, record_id, partitions[record_id]).outcome == "duplicate", seed
                case _:
                    partitions[record_id] = rng.randrange(PARTITION_COUNT)
                    [events[record_id]] = publish_message(log, record_id, partitions[record_id]).events


def test_a_release_precedes_every_record_of_a_partition_that_was_added_later():
    table, release_origin = UniqueKeyTable(), RecordOrigin(0, 7, 1000)
    value = encode_release_batch("id", "project:p", [KeyRelease(b"name", "token")], 1, None)
    table.resolve(parse_release_batch("payments", value), release_origin)
    transaction = UniqueKeyTransaction(table.markers, table.values.get, {})
    release = find_last_release(transaction, b"name", RecordOrigin(5, 0, 2000))
    # A later retraction needs this time to exclude the records that the release has already reverted.
    assert (release.token, release.log_append_time) == ("token", release_origin.log_append_time)


def test_repeating_an_interrupted_release_completes_it():
    log = SimulatedLog(random.Random(0), "messages")
    [event] = publish_message(log, "a", 0).events
    log.retract_message(event, partitions=[0])
    log.retract_message(event)
    assert publish_message(log, "a", 2).events
    assert publish_message(log, "a", 0).outcome == "duplicate"
