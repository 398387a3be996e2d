"""A short run of `make chaos`."""

from tests.chaos import faults
from tests.chaos.options import parse_options
from tests.chaos.run import run_scenario

KINDS = "kill-sequencer,kill-fanout,kill-sender,stop-projector,fail-receiver"


async def test_a_batch_of_faults_under_load_violates_no_invariant():
    options = f"--brokers 1 --faults 5 --events 600 --rate 50 --resume-limit 100 --kinds {KINDS}"
    check_result = await run_scenario(parse_options(options.split()))
    assert check_result.violated_invariants == {}
    assert check_result.states["delivered"] >= 600


def test_the_seed_determines_the_faults_and_every_kind_occurs():
    first, same_seed, other_seed = (
        list(faults.plan_batches(seed, faults.KINDS, 200, 5)) for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed
    assert sum(map(len, first)) == 200
    assert {fault.kind for batch in first for fault in batch} == set(faults.KINDS)
