"""Times the commands on a public cloud's month: 94,000 mostly short-lived VMs in 6.9 million rows.

python benchmarks/cloud_month.py [FOLDER]

A folder keeps the files, and those that are there already are used again.
"""

import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from files import measure

VMS, LASTING_VMS, STEPS, HOSTS = 94_000, 450, 30 * 288, 60


def write_month(folder: Path) -> None:
    """As such traces are published: long hashes for names, and the least, most and mean CPU to six decimals."""
    random = np.random.default_rng(0)
    daily = 1 + 0.5 * np.sin(2 * np.pi * np.arange(STEPS) / 288)
    start = random.choice(STEPS, VMS, p=daily / daily.sum())
    start[:LASTING_VMS] = 0
    life = np.ceil(random.lognormal(2, 1.72, VMS)).astype(int)
    life[:LASTING_VMS] = STEPS
    life = np.minimum(life, STEPS - start)
    vm = np.repeat(np.arange(VMS), life)
    step = start[vm] + np.arange(len(vm)) - (life.cumsum() - life)[vm]
    vcpus = random.choice([2, 4, 8], VMS, p=[0.6, 0.3, 0.1])[vm]
    share = np.minimum(random.beta(1.5, 5, VMS)[vm] * daily[step] * random.lognormal(0, 0.2, len(vm)), 1)
    frame = pd.DataFrame(
        {
            "timestamp": (int(time.time()) // 300 - STEPS + step) * 300,
            "vm": pd.Categorical.from_codes(vm, [random.bytes(32).hex() for _ in range(VMS)]),
            "least": (50 * share).round(6),
            "most": np.minimum(150 * share, 100).round(6),
            "cpu": (100 * share).round(6),
            "vcpus": vcpus,
            "memory_gib": 4 * vcpus,
        }
    ).sort_values("timestamp", kind="stable")
    frame.to_parquet(folder / "month.parquet", index=False)
    frame.to_csv(folder / "month.csv", index=False)
    print(f"{len(frame):,} rows of {VMS:,} VMs")


def main(folder: Path) -> None:
    if not (folder / "month.csv").exists():
        # In a process of its own, since a child's peak of memory begins at its parent's.
        writer = get_context("spawn").Process(target=write_month, args=(folder,))
        writer.start()
        writer.join()
    fleet, config = folder / "fleet.csv", folder / "config.yaml"
    fleet.write_text("name,cores,memory_gib\n" + "".join(f"host{n},64,384\n" for n in range(HOSTS)))
    config.write_text("database: sqlite:///powerd.db\n")
    powerd = "-m", "powerd", "--config", config
    for name in ("month.parquet", "month.csv"):
        trace = folder / name, "--cpu-unit", "percent"
        measure(f"backtest {name}", *powerd, "backtest", *trace)
        measure(f"import {name}", *powerd, "import", *trace, "--replace")
        measure(f"simulate {name}", *powerd, "simulate", *trace, "--fleet", fleet)
    measure("tune month.csv", *powerd, "tune", *trace, "--fleet", fleet)
    measure("export --vms", *powerd, "export", folder / "out.parquet", "--vms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
