"""How long a configuration takes to load, and to write with `init`. Figures are CPU seconds, the best of five."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

LOAD = "import sys, pathlib, powerd.settings.loading as l; l.load_settings(pathlib.Path(sys.argv[1]))"


def cpu_seconds(*arguments: object) -> float:
    def once() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return min(once() for _ in range(5))


def main() -> None:
    print("hosts  load, with start-up and imports  init")
    with tempfile.TemporaryDirectory() as folder:
        config, sheet = Path(folder, "config.yaml"), Path(folder, "hosts.csv")
        for count in (2, 200, 2000):
            power = "{{driver: ipmi, address: bmc{0}, username: powerd, password_env: BMC}}"
            entry = "  - name: kvm{0}\n    uri: qemu+ssh://kvm{0}/system\n    cores: 64\n    power: " + power + "\n"
            config.write_text("hosts:\n" + "".join(map(entry.format, range(count))))
            sheet.write_text("name,bmc,cores\n" + "".join(map("kvm{0},bmc{0},64\n".format, range(count))))
            init = cpu_seconds("-m", "powerd", "init", sheet, "--migrate", "--output", "-")
            print(f"{count:5}  {cpu_seconds('-c', LOAD, config):31.2f}  {init:4.2f}")


if __name__ == "__main__":
    main()
