"""Times reading traces, `powerd import` and `powerd export`, each in a process of its own.

python benchmarks/files.py [TRACE ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAKE = """
import sys, time, numpy as np, pandas as pd
name, days, vms = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
times = pd.to_datetime((time.time() // 300 - np.arange(days * 288, 0, -1)) * 300, unit="s", utc=True)
cpu = np.random.default_rng(0).gamma(2, 0.5, len(times) * vms).round(3)
frame = pd.DataFrame({"timestamp": np.repeat(times.strftime("%FT%TZ") if name.endswith("csv") else times, vms)})
if vms > 1:
    frame = frame.assign(vm=np.tile([f"vm-{n}" for n in range(vms)], len(times)), vcpus=4, memory_mib=8192)
write = pd.DataFrame.to_csv if name.endswith("csv") else pd.DataFrame.to_parquet
write(frame.assign(cpu=cpu), name, index=False)
"""
READ = "import sys, pathlib, powerd.files.traces as traces; traces.read_trace(pathlib.Path(sys.argv[1]))"
MADE = {
    "totals-30-days.csv": (30, 1),
    "totals-400-days.csv": (400, 1),
    "500-vms-3-days.parquet": (3, 500),
    "500-vms-30-days.parquet": (30, 500),
    "500-vms-3-days.csv": (3, 500),
    "500-vms-30-days.csv": (30, 500),
}


def measure(label: str, *arguments: str | Path) -> None:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(f"{label:<44}{usage.ru_utime + usage.ru_stime:6.2f} s of CPU{usage.ru_maxrss / 1024:7.0f} MiB", flush=True)


def main() -> None:
    for given in sys.argv[1:]:
        measure(f"read {Path(given).name}", "-c", READ, given)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, shape in MADE.items():
            subprocess.run([sys.executable, "-c", MAKE, folder / file, *map(str, shape)], check=True)
            measure(f"read {file}", "-c", READ, folder / file)
        for days in (30, 400):
            config = folder / f"{days}.yaml"
            config.write_text(f"database: sqlite:///{folder}/{days}.db\n")
            powerd = ("-m", "powerd", "--config", config)
            for label in ("import", "import again"):
                measure(f"{label}, {days} days", *powerd, "import", folder / f"totals-{days}-days.csv")
            measure(f"export, {days} days", *powerd, "export", folder / "out.csv")


if __name__ == "__main__":
    main()
