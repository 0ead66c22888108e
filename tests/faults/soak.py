"""The fault tests, for a long time: `python -m tests.faults.soak [TICKS] [FIRST_SEED]`."""

import sys
from itertools import count

from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.faults.machine import FaultyRoom

if __name__ == "__main__":
    ticks, first_seed = map(int, [*sys.argv[1:], *["1000000", "0"][len(sys.argv) - 1 :]])
    batch = settings(
        max_examples=100, stateful_step_count=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    for number in count(first_seed):
        run_state_machine_as_test(seed(number)(type("Seeded", (FaultyRoom,), {})), settings=batch)
        print(f"seed {number}: no rule broken in {FaultyRoom.ticks:,} ticks so far", flush=True)
        if FaultyRoom.ticks >= ticks:
            break
