"""The selector in docs/plugins.md, built and installed as a package of its own."""

import csv
import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()


def test_a_selector_from_another_package_decides_which_hosts_sleep(powerd, tmp_path):
    package, site = tmp_path / "package", tmp_path / "site"
    package.mkdir()
    for name, text in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (package / name).write_text(text)
    install = ["install", "--no-index", "--no-build-isolation", "--target", site, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    # The large host is also the most frugal, so the default selector keeps it.
    (tmp_path / "fleet.csv").write_text(
        "name,cores,idle_watts,peak_watts\ns1,8,100,200\nbig,32,100,200\ns2,8,100,200\n"
    )
    (tmp_path / "trace.csv").write_text(
        "timestamp,cpu\n" + "".join(f"{1_800_000_000 + 300 * n},2\n" for n in range(20))
    )

    def first_to_sleep(selector):
        arguments = "--fleet", "fleet.csv", "--actions", "actions.csv", "--set", f"policy.selector={selector}"
        powerd("simulate", "trace.csv", *arguments, env={"PYTHONPATH": str(site)})
        return next(csv.DictReader((tmp_path / "actions.csv").read_text().splitlines()))["host"]

    assert first_to_sleep("largest-first") == "big"
    assert first_to_sleep("efficiency") != "big"
