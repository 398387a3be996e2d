"""`make chaos`, or with `soak` the soak test. Exits with 1 if an invariant was violated."""

import gc
import logging
import sys
from functools import partial

import uvloop

from tests.chaos import run, soak
from tests.chaos.options import parse_options
from tests.chaos.stopping import kill_on_signal

logging.disable()  # the harness's own clients would log every outage
# A full garbage collection traverses the state of every record, which stalls the receivers.
gc.set_threshold(100_000, 50, 50)
options = parse_options()
with kill_on_signal():
    check_result = uvloop.run(
        (soak if options.soak else run).run_scenario(options, partial(print, flush=True))
    )
sys.exit(bool(check_result.violated_invariants))
