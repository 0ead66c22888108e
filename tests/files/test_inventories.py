"""Hosts as inventory tools export them."""

import csv
import io
import zipfile
from datetime import datetime

import pytest
from openpyxl import Workbook

from powerd.errors import BadInputError
from powerd.files.fleets import read_fleet
from powerd.files.host_lists import read_hosts
from powerd.settings.hosts import HostSettings
from powerd.settings.loading import load_settings

HOSTS = tuple(HostSettings(name=f"esx{n}.example.com", cores=20, memory_mib=262020) for n in (1, 2))
VHOST = {
    "Datacenter": "North",
    "Cluster": "Main",
    "in Maintenance Mode": False,
    "CPU Model": "Example CPU @ 2.40GHz",
    "Speed": 2400,
    "# CPU": 2,
    "Cores per CPU": 10,
    "# Cores": 20,
    "CPU usage %": 21,
    "# Memory": 262020,
    "Memory Tiering Type": "noTiering",
    "Memory usage %": 55,
    "# vCPUs": 52,
    "vRAM": 136792,
    "VM Used memory": 19854,
    "Boot time": datetime.fromisoformat("2025-02-11 06:12:41"),
    "DNS Servers": "192.0.2.1, 192.0.2.2",
    "Domain": "example.com",
}


def vhost(**changes):
    cells = {title: cell for title, cell in (VHOST | changes).items() if cell is not None}
    return [["Host", *cells], *([host.name, *cells.values()] for host in HOSTS)]


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def as_xlsx(**sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def rvtools(**changes):
    host = HOSTS[0].name
    return as_xlsx(
        vInfo=[["VM", "Powerstate", "DNS Name", "CPUs", "Memory", "Host"], ["web", "poweredOn", "web", 4, 8192, host]],
        vCluster=[["Name", "NumHosts", "NumCpuCores", "TotalMemory"], ["Main", 2, 40, 524040]],
        vHost=vhost(**changes),
        vNIC=[
            ["Host", "Network Device", "Driver", "Speed", "MAC"],
            [host, "vmnic0", "igbn", 1000, "52:54:00:00:00:01"],
        ],
        vMetaData=[["RVTools version", "Server"], ["4.6.1", "vcenter"]],
    )


def rewritten(workbook, part, change):
    with (
        zipfile.ZipFile(io.BytesIO(workbook)) as old,
        zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    return data.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        rvtools(),
        rvtools(**{"Boot time": 45699.2588}),
        rewritten(rvtools(), "sheet", lambda xml: xml.replace(b'ref="A1:S3"', b'ref="A1:XFD1048576"')),
        as_xlsx(a=[["Name", "RAM", "Cores"], [None, "MiB"], *([host.name, 262020, 20] for host in HOSTS)]),
        as_csv(vhost()).lower(),
        as_csv(vhost(**{"Boot time": "2/11/2025 6:12:41 AM", "# Memory": "262,020"})),
        as_csv(vhost(**{"Boot time": "11.02.2025 06:12:41", "# Cores": None})).encode("utf-16"),
        as_csv([["Name", "NumCpu", "MemoryTotalMB", "MemoryUsageMB"], *([h.name, 20, 262020, 9] for h in HOSTS)]),
        as_csv(
            [
                ["Name", "CPU", "Cores", "Memory Size (MB)", "Boot", "Shutdown disk"],
                *([h.name, "Xeon", 20, 262020, "UEFI", "480 GB"] for h in HOSTS),
            ]
        ),
    ],
    ids=[
        "xlsx",
        "serial dates",
        "wrong dimensions",
        "units",
        "lower case",
        "csv",
        "only sockets",
        "PowerCLI",
        "by hand",
    ],
)
def test_an_inventory_gives_the_hosts_of_a_clean_fleet(saved, content):
    assert read_fleet(saved(content)) == HOSTS


def test_init_takes_the_hosts_sheet_of_a_workbook_and_says_so(saved, powerd, tmp_path):
    said = powerd("init", saved(rvtools(), "all.xlsx"), "-o", "c.yaml", "--migrate").stderr
    assert "sheet 'vHost'" in said and "memory_mib from '# Memory' in MiB" in said and "Boot time, DNS" in said
    host = load_settings(tmp_path / "c.yaml").hosts[1]
    assert (host.name, host.cores, host.memory_mib, host.boot_time) == (HOSTS[1].name, 20, 262020, HOSTS[1].boot_time)


@pytest.mark.parametrize(
    ("cell", "address"),
    [
        ("10.0.0.5/24", "10.0.0.5"),
        ("10.0.0.5 / 255.255.255.0", "10.0.0.5"),
        ("10.0.0.5 255.255.255.0", "10.0.0.5"),
        ("10.0.0.5/24 (idrac-kvm1)", "10.0.0.5"),
        ("[2001:db8::5]/64", "2001:db8::5"),
        ("[2001:db8::5]:623", "[2001:db8::5]:623"),
        ("010.000.000.050", "10.0.0.50"),
        ("2001:db8::5/64", "2001:db8::5"),
        ("https://10.0.0.5/", "https://10.0.0.5/"),
        ("\u2014", None),
    ],
)
def test_an_address_loses_what_an_ip_inventory_adds(saved, cell, address):
    netbox = (
        f"Name,Status,Rack,IP Address,OOB IP,URL\nkvm1,Active,R1,192.0.2.7/24,{cell},https://netbox/dcim/devices/1/"
    )
    [(host, _, _)] = read_hosts([str(saved(netbox))], None).entries
    assert (host.get("power", {}).get("address"), host["rack"], host.get("uri")) == (address, "R1", None)


def test_a_hosts_own_address_and_switch_port_are_not_its_bmcs(saved):
    phpipam = (
        "ip address,ip state,hostname,mac,device,port,iDRAC\n192.0.2.7,Used,kvm1,52:54:00:00:00:01,sw1,12,10.0.0.5"
    )
    assert read_hosts([str(saved(phpipam))], None).entries[0][0] == {"name": "kvm1", "power": {"address": "10.0.0.5"}}
    with pytest.raises(BadInputError, match=r"line 2: '10.0.0.0/24' .* is a network"):
        read_hosts([str(saved("name,bmc\na,10.0.0.0/24"))], None)


@pytest.mark.parametrize(
    "text",
    [
        "node,cpu,maxcpu,mem,maxmem\na,0.03,64,1200000000,274877906944\nb,0.2,64,900000000,274877906944",
        "vHostName,vHostNumCpu,vHostNumCpuCores,vHostMemorySize,vHostBootTime\na,2,64,262144,3/4/2026 10:11:12 AM",
        "Host,Sockets,Cores/Socket,RAM (GB)\na,2,32,256",
        "Host,# Cores,# Memory,Boot time\na,64,262144,Wed Mar  4 10:11:12 2026\nb,64,262144,Unknown",
    ],
)
def test_what_a_host_is_doing_is_not_taken_for_what_it_has(saved, text):
    assert {(host.cores, host.memory_mib, host.boot_time) for host in read_fleet(saved(text))} == {(64, 262144, 300)}


def test_a_list_of_uris_may_be_utf_16(saved):
    listed = read_hosts([str(saved("qemu+ssh://a/system\r\nqemu+ssh://b/system\r\n".encode("utf-16")))], None)
    assert [host["name"] for host, _, _ in listed.entries] == ["a", "b"]


ENTITIES = b'<!DOCTYPE w [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;&a;">]>'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: rvtools(**{"# Cores": "many"}), "sheet 'vHost', line 2: 'many' in column '# Cores'"),
        (lambda: as_csv(vhost(**{"# Cores": None, "Cores per CPU": None})), "no figure in a column 'cores'"),
        (lambda: rvtools(**{"# Memory": "262.020"}), "could be 262.020 or 262020"),
        (lambda: as_xlsx(north=vhost(), south=vhost()), "'north', 'south' are equally likely"),
        (lambda: rewritten(rvtools(), "styles", lambda xml: xml + b" " * 2**23), "limit of 128 MiB, or 100 times"),
        (
            lambda: rewritten(rvtools(), "sheet4", lambda xml: xml.replace(b'r="3"', b'r="2000000000"')),
            "2,000,000 cells",
        ),
        (
            lambda: rewritten(rvtools(), "sheet4", lambda xml: ENTITIES + xml.rpartition(b"?>")[2]),
            "as an .xlsx workbook",
        ),
        (lambda: rvtools()[:2000], "as an .xlsx workbook"),
        (lambda: "node,cpu\na,0.03\nb,0.2", "no figure in a column 'cores'"),
        (lambda: "Name,Memory Size (MB),CPUs,NICs\nesx1,262020,2,4", "give its cores, not sockets"),
        (lambda: "VM,Powerstate,CPUs,Host\nweb,poweredOn,4,esx1\ndb,poweredOn,4,esx2", "lists VMs, not hosts"),
        (lambda: "kvm1,32,256\nkvm2,32,256", "has no header"),
        (lambda: '[{"name": "a", "cores": 4}]', "is JSON"),
    ],
)
def test_an_inventory_that_is_unclear_damaged_or_too_large_is_refused(saved, content, message):
    with pytest.raises(BadInputError, match=message):
        read_fleet(saved(content()))


@pytest.mark.parametrize(
    ("last", "hosts"), [("Cluster total", 2), ("Total (2 hosts)", 2), ("All", 2), ("big", 3), ("all-flash1", 3)]
)
def test_a_last_row_that_adds_up_the_others_is_no_host_unless_it_is_named_like_one(saved, last, hosts):
    sheet = saved(f"Server,Cores\nkvm1,40\nkvm2,40\n{last},80\n")
    assert len(read_fleet(sheet)) == len(read_hosts([str(sheet)], None).entries) == hosts


def test_a_large_last_host_with_a_space_in_its_name_is_never_dropped(saved):
    assert len(read_fleet(saved("name,cores\nServer 1,40\nServer 2,40\nServer 3,80\n"))) == 3
    assert len(read_fleet(saved("name,cores\nkvm1,40\nbig box,80\nkvm2,40\n"))) == 3
    with pytest.raises(BadInputError, match="line 4: 'big box' has as many cores as the others together"):
        read_fleet(saved("name,cores\nkvm1,40\nkvm2,40\nbig box,80\n"))


@pytest.mark.parametrize(
    "text",
    [
        "Hostname,Socket(s),Core(s) per socket,Installed RAM (GB),Idle (W),Max (W)\nkvm1,2,20,64,120,500",
        "Server,Sockets,Cores,Threads,Physical Memory (GB),Power idle (W),Power max (W)\nkvm1,2,40,80,64,120,500",
    ],
)
def test_titles_as_people_write_them(saved, text):
    assert read_fleet(saved(text)) == (HostSettings(name="kvm1", cores=40, memory_mib=65536, watts=(120, 500)),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hostname,CPU Model,CPUs\nkvm1,Example 6230,2", "give its cores, not sockets"),
        ("Hostname,Sockets,Cores,Threads\nkvm1,2,20,80", "seems to count one socket's cores"),
    ],
)
def test_sockets_and_the_cores_of_one_are_not_taken_for_a_hosts_cores(saved, text, message):
    with pytest.raises(BadInputError, match=message):
        read_fleet(saved(text))
