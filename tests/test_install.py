import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package_and_its_migrations(tmp_path):
    source, wanted = tmp_path / "source", set()
    for folder, prefix in (("powerd", ""), ("migrations", "powerd/")):
        shutil.copytree(PROJECT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
        wanted |= {f"{prefix}{path.relative_to(source)}" for path in (source / folder).rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    assert wanted - set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()) == set()
