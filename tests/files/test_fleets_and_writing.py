import csv
import math

import pytest

from powerd.errors import BadInputError
from powerd.files.fleets import read_fleet
from powerd.files.writing import write_csv
from powerd.settings.hosts import HostSettings

HOST = HostSettings(name="007", cores=32.5, memory_mib=262144, watts=(150, 1400), boot_time=600, shutdown_time=300)


@pytest.mark.parametrize(
    "text",
    [
        "name,cores,memory_mib,idle_watts,peak_watts,boot_seconds,shutdown_seconds\n007,32.5,262144,150,1400,600,300",
        "Our hosts\n\nHost;Cores;Memory (MiB);Idle (W);Peak (W);Boot (min);Shutdown (s)\n"
        "007;32,5;262.144;150;1.400;10;300\nTotal;32,5;;;;;",
        "Hostname,CPUs,RAM,Idle,Peak,Boot time,Shutdown time,Owner\n007,32.5,256 GB,150 W,1.4 kW,10m,5 min,Ann",
    ],
)
def test_a_fleet_as_people_save_it_reads_like_a_clean_one(saved, text):
    assert read_fleet(saved(text)) == (HOST,)


def test_a_power_table_may_be_whole_partial_or_missing(saved):
    header = "name,cores,memory_gib,always_on," + ",".join(f"watts_{load}" for load in range(0, 101, 10))
    rows = ["a,2,4,yes," + ",".join(str(80 + n * n) for n in range(11)), "b,2,,,100,,120,,,,,,,,160", "c,2"]
    a, b, c = read_fleet(saved("\n".join([header, *rows])))
    assert (a.watts, a.memory_mib, a.always_on) == (tuple(80 + n * n for n in range(11)), 4096, True)
    assert b.watts == (100, 120, 130, 140, 150, 160)
    assert c == HostSettings(name="c", cores=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,cores\na,1\na,2", "line 3: host 'a' is also in line 2"),
        ("name,cores\na,0", "line 2.* must be above 0"),
        ("name,cores\na,", "line 2: host 'a' has no figure"),
        ("name,cores\n,4", "line 2: the host has no name"),
        ("name,cores,memory\na,4,256", "name the unit"),
        ("name,cores,idle_watts\na,4,100", "give both"),
        ("name,cores,idle_watts,peak_watts\na,4,400,100", "below the 400 W at idle"),
        ("name,cores,boot_secs\na,4,900", "call it 'boot_seconds'"),
        ("name,cores,count\na,4,10", "a row of its own"),
        ("name,cores,always_on\na,4,maybe", "neither yes nor no"),
    ],
)
def test_a_doubtful_fleet_is_refused(saved, text, message):
    with pytest.raises(BadInputError, match=message):
        read_fleet(saved(text))


def test_names_stay_text_and_stamps_are_in_utc(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", 'a,"b"', "a\r=b"]
    write_csv(tmp_path / "out.csv", ["timestamp", "vm", "a", "b"], [(0.5, name, -1.5, math.nan) for name in names])
    with (tmp_path / "out.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert [row[1] for row in rows] == ["'=1+1", "'+a", "'-a", "'@a", "'\t=a", 'a,"b"', "a\n=b"]
    assert rows[0] == ["1970-01-01T00:00:00.500000Z", "'=1+1", "-1.5", ""]
