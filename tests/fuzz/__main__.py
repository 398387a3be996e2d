"""Fuzzes filters and templates: `python -m tests.fuzz [--inputs N] [--seed N]`.

Half of the inputs are generated and compared with an independent interpreter. The other half are mutated
sources and documents.
"""

import argparse
import random
from collections import Counter

from tests.fuzz.mutation import check_mutated_filter, check_mutated_template
from tests.support.expression_oracles import check_random_filter, check_random_template

CHECKS = check_random_filter, check_random_template, check_mutated_filter, check_mutated_template

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--inputs", type=int, default=1_000_000)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
rng = random.Random(arguments.seed)
for check in CHECKS:
    results = Counter(check(rng) for _ in range(arguments.inputs // len(CHECKS)))
    print(f"{check.__name__}: {results.total():,} inputs, {dict(results)}")
