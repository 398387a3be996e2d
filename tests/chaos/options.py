"""The command-line options of the fault run and the soak test."""

import argparse
from pathlib import Path

from tests.chaos import faults


def _parse_kinds(text):
    for pattern in (patterns := text.split(",")):
        if not faults.match_kinds([pattern]):
            raise argparse.ArgumentTypeError(f"{pattern} is none of: {', '.join(faults.KINDS)}")
    return faults.match_kinds(patterns)


def parse_positive_int(text):
    if (number := int(text)) < 1:
        raise ValueError
    return number


def parse_options(arguments=None):
    defaults = {"formatter_class": argparse.ArgumentDefaultsHelpFormatter}
    parser = argparse.ArgumentParser("python -m tests.chaos", description="The long fault run.", **defaults)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="random seed of the faults and the load")
    add("--faults", type=parse_positive_int, default=200, help="number of faults")
    add(
        "--events",
        type=parse_positive_int,
        default=1_000_000,
        help="minimum number of events; publishing continues until the last fault",
    )
    add("--rate", type=parse_positive_int, default=800, help="events a second")
    add("--kinds", type=_parse_kinds, default="*", help="such as kill-sender,'*-broker'")
    add(
        "--overlap",
        type=parse_positive_int,
        default=5,
        help="concurrent faults; 1 measures each kind separately",
    )
    add("--brokers", type=parse_positive_int, default=3, help="number of brokers")
    add("--resume-limit", type=float, default=15, help="seconds")
    add("--log", type=Path, help="append the engine's log to this file")
    soak = parser.add_subparsers(dest="soak").add_parser("soak", help="memory under long load", **defaults)
    add = soak.add_argument
    add("--minutes", type=float, default=20, help="of mixed load")
    add("--waiting", type=parse_positive_int, default=1_000_000, help="deliveries for one hanging endpoint")
    add("--hanging", dest="hanging_count", type=parse_positive_int, default=10_000, help="endpoints")
    add("--rate", type=parse_positive_int, default=100, help="events a second for healthy endpoints")
    return parser.parse_args(arguments)
