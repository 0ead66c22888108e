"""The documented path, as an operator types it."""

import json
import math
import re
import time

import pytest
import yaml

from powerd.cluster.records import Request
from powerd.files.importing import proxmox_history
from powerd.store.client import Client
from tests.platforms.proxmox.cluster import GIB
from tests.platforms.proxmox.server import SECRET


@pytest.fixture
def typed(powerd, tmp_path):
    files = ("--config", tmp_path / "config.yaml", f"--set=database=sqlite:///{tmp_path}/powerd.db")
    return lambda *arguments, **more: powerd(*files, *arguments, **more)


def office_hours(guest, at):
    return guest.cores * (2 + math.sin(at * 2 * math.pi / 86400))


def test_from_nothing_to_an_estimate_that_knows_three_nodes_cannot_sleep(new_site, typed):
    site = new_site(3, version=8)
    pve, start = site.pve, ["init", "--proxmox", f"{site.pve.endpoints[1]}/#v1:0", "--token", "powerd@pve!read"]
    pve.add("web", "pve1"), pve.add("ct", "pve2", kind="lxc")
    pve.demand, pve.nodes["pve3"].mac = office_hours, None
    said = typed(*start, status=2).stderr
    assert "--privs 'Sys.Audit VM.Audit Datastore.Audit SDN.Audit Pool.Audit'" in said
    assert "--ca-file" in typed(*start, "--password-stdin", stdin=SECRET, status=1).stderr
    assert not list(site.folder.iterdir())
    done = typed(*start, "--password-stdin", "--ca-file", pve.ca_file, stdin=SECRET)
    assert "let pve3 be woken" in done.stdout
    assert SECRET not in done.stdout + done.stderr + site.file.read_text()
    written = yaml.safe_load(site.file.read_text())
    assert sorted(written["proxmox"]["endpoints"]) == pve.endpoints
    assert (written["host_defaults"]["cores"], written["host_defaults"]["memory_mib"]) == (16, 65536)
    assert written["hosts"][0] == {"name": "pve1", "power": {"mac": "02:00:00:00:00:01"}}

    *_, conclusion, ways_out = typed("doctor").stdout.splitlines()
    assert "no host can ever sleep: the cluster's quorum needs 2 votes" in conclusion
    assert all(way in ways_out for way in ("no HA", "spare_hosts", "votes", "QDevice"))

    assert "rows of up to 3 h, and coarse rows hide bursts" in typed("import", "--proxmox", "--since", "2d").stdout
    default, bold = (
        json.loads(typed(*change, "simulate", "--json").stdout) for change in ([], ["--set=policy.spare_hosts=0"])
    )
    assert "coarse rows hide bursts" in default["notices"][0]
    assert default["savings"]["saved_kwh"] == pytest.approx(0, abs=1e-6)
    assert 0.2 < 1 - bold["results"]["forecast"]["kwh"] / bold["results"]["always-on"]["kwh"] < 1 / 3
    assert {method for _, method, _ in pve.calls} == {"GET"}


def test_history_takes_the_finest_rows_from_a_node_that_stays_on(either_site):
    pve = either_site.pve
    web, _ = pve.add("web", "pve1", cores=0.5), pve.add("off", "pve1", status="stopped")
    pve.add("web", "pve2", kind="lxc", vcpus=16, memory=64 * GIB)
    pve.demand, pve.born, now = office_hours, pve.now - 5 * 86400, pve.now
    hosts = [{"name": name, "always_on": name == "pve4"} for name in pve.nodes]
    trace, longest = proxmox_history(either_site.settings("read", hosts=hosts), now - 30 * 86400, now)
    assert (trace.names, longest) == (("web (100)", "web (102)"), {8: 10800, 9: 1800}[pve.version])
    assert {via for via, _, path in pve.calls if "rrddata" in path} == {"pve4"}
    assert trace.times[-1] - trace.times[0] == pytest.approx(5 * 86400, abs=10800 + 600)
    assert (set(trace.memory_mib[trace.vm == 0]), set(trace.memory_mib[trace.vm == 1])) == ({4096}, {1024})
    recent = [office_hours(web, at + 150) for at in trace.times[-10:-1]]
    assert trace.cpu[trace.vm == 0][-10:-1] == pytest.approx(recent, abs=0.002)


def test_doctor_names_what_is_wrong_and_what_would_allow_more(site, typed):
    pve = site.pve
    pve.add("db", "pve1", ha="started", tags="plb_pin_pve1")
    pve.ceph, pve.options["crs"] = ["pve2", "pve3"], {"ha-auto-rebalance": 1}
    pve.replication = [{"id": "100-0", "guest": 100, "target": "pve4"}]
    site.settings("read", mode="live")
    report = typed("doctor", status=1).stdout
    for words in (
        "failure  powerd@pve!read: it lacks VM.Migrate and Sys.PowerMgmt",
        "failure  HA: its automatic rebalancing",
        "its shutdown policy is conditional",
        "pve2, pve3: it is part of Ceph",
        "pve4: it is the target of replication job 100-0",
        "ProxLB: its tags are on db",
        "it takes 3 of 5 votes",
    ):
        assert words in report
    assert "1 could sleep with a proved `power` section for pve5" in report.splitlines()[-1]


def test_without_quorum_doctor_names_the_way_out_and_it_needs_no_daemon(site, typed):
    pve = site.pve
    site.settings()
    for name in ("pve1", "pve4", "pve5"):
        pve.crash(name)
    (failure, fix), *others = re.findall(r"(.*no quorum.*)\n(.*)", typed("doctor", status=1).stdout)
    assert (failure.split()[0], "powerd wake --all" in fix, others) == ("failure", True, [])
    typed("wake", "--all")
    assert sorted(pve.commands) == [("wake", "pve1"), ("wake", "pve4"), ("wake", "pve5")]


def test_a_cycle_proves_the_wake_and_is_refused_where_quorum_needs_the_node(site, typed):
    pve = site.pve
    pve.boot_seconds = pve.join_seconds = pve.shutdown_seconds = 0.1
    site.settings(host_defaults={"boot_time": 1}, interval=0.5, timeouts={"boot": 60, "shutdown": 60})
    pve.add("db", "pve5", ha="started")
    typed("doctor", "--cycle", "pve5", "--yes")
    assert [command[:2] for command in pve.commands] == [("migrate", "db"), ("shutdown", "pve5"), ("wake", "pve5")]
    pve.guests.clear()
    assert json.loads(typed("doctor", "--json").stdout)["can_sleep"] == {"default": 1}
    pve.crash("pve4")
    assert "quorum" in typed("doctor", "--cycle", "pve5", "--yes", status=1).stderr
    typed("doctor", "--cycle", "pve5", "--yes", "--use-spare")
    typed("wake", "pve4", "--wait")
    assert (pve.named("on"), pve.harm) == (list(pve.nodes), [])


@pytest.mark.parametrize("ha", ["", "started"])
def test_an_operator_may_give_up_the_spare_but_not_the_margin_for_ha(new_site, typed, ha):
    site = new_site(3)
    pve = site.pve
    pve.add("web", "pve3", ha=ha)
    pve.boot_seconds = pve.join_seconds = pve.shutdown_seconds = 0.1
    settings = site.settings(host_defaults={"boot_time": 1}, interval=0.5, timeouts={"boot": 60, "shutdown": 60})
    proof = Request("proved", time.time(), "pve3", facts={"fingerprint": settings.hosts[2].power.fingerprint})
    Client.for_settings(settings).add_request(proof)
    done = typed("drain", "pve3", "--off", "--use-spare", status=1 if ha else 0)
    assert (pve.named("off"), pve.harm) == ([] if ha else ["pve3"], [])
    assert ("then it is powered off" in done.stdout) == (not ha)
    if ha:
        assert "quorum" in done.stdout + done.stderr
        assert pve.commands == []
        assert typed("place", "--vcpus", 2, "--memory", "60G", "--wake").stdout in ("pve1\n", "pve2\n")


def test_a_drained_node_of_another_pool_gives_no_vote_although_it_is_up(site, typed):
    hosts = [{"name": f"pve{n}", "pool": "a" if n < 4 else "b"} for n in range(1, 6)]
    settings = site.settings(hosts=hosts, policy={"spare_hosts": 1, "min_hosts": 1})
    assert "quorum" in typed("drain", "pve3", "pve5", "--preview", status=1).stdout
    assert "powered off" not in typed("drain", "pve3", "--preview").stdout
    Client.for_settings(settings).add_request(Request("drain", time.time(), "pve5"))
    assert "quorum" in typed("drain", "pve3", "--preview", status=1).stdout
