"""A platform plug-in of empty hosts, each of which is on while the file that its `uri` names exists.

Files beside those bring trouble: reads hang while there is a `hang`, and raise while there is a `fail`.
"""

import time
from pathlib import Path

import numpy as np

from powerd.cluster.snapshot import Hosts, Snapshot


class FilePlatform:
    migrates = False

    def __init__(self, settings, read_only):
        self._files = {host.name: Path(host.uri) for host in settings.hosts}
        self._folder = Path(settings.hosts[0].uri).parent

    def observe(self, now):
        self._note("begins")
        try:
            while (self._folder / "hang").exists():
                self._note("hang")
                time.sleep(0.05)
            if (self._folder / "fail").exists():
                self._note("fail")
                raise RuntimeError("a fault in a plug-in")
        finally:
            self._note("ends")
        readable = np.array([file.exists() for file in self._files.values()])
        zero = np.zeros(len(readable))
        no, services = zero.astype(bool), (frozenset(),) * len(zero)
        figures = (zero + 8, zero + 8192, zero, zero, zero, zero.astype(np.int64))
        return Snapshot(now, Hosts(tuple(self._files), readable, *figures, no, no, services))

    def _note(self, word):
        with (self._folder / "reads").open("a") as reads:
            print(word, file=reads)

    def occupants(self, host):
        return []

    def _nothing(self, *_):
        pass

    close_host = open_host = before_wake = after_shutdown = disconnect = _nothing
