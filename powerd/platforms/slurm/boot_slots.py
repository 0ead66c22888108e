"""Limits the boots in a rack across processes: Slurm starts a new ResumeProgram for each batch of nodes."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path


@contextmanager
def boot_slot(folder: Path, rack: str, slots: int, pause: float) -> Iterator[None]:
    """Waits for one of the rack's lock files. The kernel frees it if this process dies."""
    stem = f"powerd-boot-{sha256(rack.encode()).hexdigest()[:16]}"
    while True:
        for slot in range(slots):
            path = folder / f"{stem}-{slot}"
            with path.open("a") as file:
                with suppress(OSError):  # a run by root must not lock SlurmUser out
                    os.lchown(path, folder.stat().st_uid, -1)
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield
                return
        time.sleep(pause)
