"""What the platform sees, refuses and does, call by call."""

import time
from dataclasses import replace

import pytest

from powerd.cluster.states import Power
from powerd.errors import BadInputError, PlatformError, PowerError, UnsettledMoveError, VmLostError
from powerd.platforms.identity import Identity
from powerd.policy.floor import quorum_breach
from powerd.power.proxmox import Proxmox
from tests.lab.waiting import wait_until
from tests.platforms.libvirt.conftest import move
from tests.platforms.proxmox.cluster import GIB, LIVE, READ
from tests.platforms.proxmox.conftest import barred, blockers, kept_on
from tests.platforms.proxmox.server import SECRET

EVEN = {"Algorithm": "Fifty-Fifty split", "State": "Connected", "QNetd host": "127.0.0.99:5403"}
ODD = EVEN | {"Algorithm": "LMS"}
NO_SPARE = {"policy": {"spare_hosts": 0}}


@pytest.fixture(autouse=True)
def no_dns(monkeypatch):
    def look_up(resolver, name):
        if name == "nas.example.org":
            resolver._found[name] = frozenset({"127.1.0.4"})

    monkeypatch.setattr("powerd.platforms.identity.Resolver._look_up", look_up)


def may_sleep(snapshot):
    hosts = snapshot.hosts
    staying = hosts.readable.copy()
    for row in reversed(range(len(hosts))):
        staying[row] = False
        staying[row] = row in hosts.keep_on or quorum_breach(hosts, staying) is not None
    return len(hosts) - staying.sum()


def refuses(call, *arguments, match):
    with pytest.raises(PlatformError, match=match):
        call(*arguments)


# Trap 1: sleeping away quorum resets HA nodes.


@pytest.mark.parametrize(
    ("size", "no_margin", "margin", "with_qdevice"),
    [(2, 0, 0, 0), (3, 1, 0, 0), (4, 1, 0, 1), (5, 2, 1, 0), (6, 2, 1, 2), (7, 3, 2, 0), (8, 3, 2, 3)],
)
def test_as_many_nodes_may_sleep_as_quorum_allows(new_site, size, no_margin, margin, with_qdevice):
    site = new_site(size)
    assert (may_sleep(site.look(site.platform(**NO_SPARE))), may_sleep(site.look())) == (no_margin, margin)
    site.pve.qdevice = ODD if size % 2 else EVEN
    assert may_sleep(site.look()) == with_qdevice


def test_ha_keeps_a_margin_without_any_spare_and_for_ten_minutes_after_it_ends(new_site):
    site = new_site(3)
    guest, platform = site.pve.add("db", "pve1", ha="started"), site.platform(**NO_SPARE)
    assert may_sleep(site.look(platform)) == 0
    refuses(platform.occupants, "pve3", match="quorum needs it")
    guest.ha = ""
    for seconds, sleepers in (500, 0), (400, 1):
        site.pve.pass_time(seconds)
        assert may_sleep(site.look(platform)) == sleepers


@pytest.mark.parametrize(("votes", "sleepers"), [(2, 0), (3, 2)])
def test_a_node_with_most_of_the_votes_stays_on_and_frees_the_others(new_site, votes, sleepers):
    site = new_site(3)
    site.pve.nodes["pve1"].votes = votes
    snapshot = site.look()
    assert kept_on(snapshot) == {"pve1": "indispensable"}
    assert may_sleep(snapshot) == min(sleepers, 1)  # a second endpoint stays


def test_votes_are_counted_afresh_with_nodes_on_their_way_down_as_off(site):
    platform, other_pool = site.platform(), site.platform(hosts=[{"name": "pve4"}])
    site.look(platform)
    assert platform.occupants("pve5") == []
    other_pool.close_host("pve4")
    refuses(platform.occupants, "pve5", match="quorum needs it")
    other_pool.open_host("pve4")
    assert platform.occupants("pve5") == []
    site.pve.add("db", "pve1", ha="started")
    site.pve.shut_down("pve3")
    refuses(platform.occupants, "pve5", match="quorum needs it")


def test_a_part_of_the_cluster_counts_the_votes_of_the_rest(site):
    part = site.platform(hosts=[{"name": "pve4"}, {"name": "pve5"}])
    assert may_sleep(site.look(part)) == 1
    site.pve.crash("pve2")
    assert may_sleep(site.look(part)) == 0


def test_a_qdevice_whose_daemon_died_is_still_expected_also_after_a_restart(site):
    site.pve.qdevice, platform, restarted = ODD, site.platform(**NO_SPARE), site.platform(**NO_SPARE)
    assert may_sleep(site.look(platform)) == 4
    site.pve.qdevice_daemon = False
    restarted.load(platform.dump())
    assert may_sleep(site.look(restarted)) == 0
    site.pve.qdevice, site.pve.config_version = {}, 4
    assert may_sleep(site.look(restarted)) == 2


def test_the_nodes_behind_the_endpoints_never_all_sleep(site):
    platform = site.platform(proxmox={"endpoints": site.pve.endpoints[4:]}, **NO_SPARE)
    site.look(platform)
    refuses(platform.occupants, "pve5", match="proxmox.endpoints needs it")
    assert platform.occupants("pve4") == []


# Trap 2: a weak token makes full nodes look empty.


@pytest.mark.parametrize("missing", [*READ, None])
def test_a_token_that_cannot_see_everything_finds_no_node_empty(site, missing):
    guest, platform = site.pve.add("web", "pve5"), site.platform()
    site.look(platform)
    site.pve.tokens["live"] = tuple(name for name in LIVE if name != missing)
    site.pve.no_access = {} if missing else {"live": guest.vmid}
    refuses(platform.occupants, "pve5", match=missing or "VM.Audit on /vms/100")
    assert not site.look().hosts.readable.any()


def test_read_rights_are_enough_for_dry_run_and_refused_loudly_in_live_mode(site):
    site.pve.add("web", "pve1")
    snapshot = site.look(site.platform("read", read_only=True))
    assert (snapshot.hosts.readable.all(), snapshot.hosts.hold, blockers(snapshot)) == (True, None, {})
    hold = site.look(site.platform("read", mode="live")).hosts.hold
    assert (hold.is_failure, hold.why.words()) == (True, "the token lacks VM.Migrate, Sys.PowerMgmt")
    refuses(site.platform("read").occupants, "pve5", match="lacks Sys.PowerMgmt")
    refuses(site.platform(read_only=True).wake_host, "pve5", match="read-only")
    assert {method for _, method, _ in site.pve.calls} == {"GET"}


# Trap 3: a shutdown takes the guests along, and arrivals are invisible.


@pytest.mark.parametrize("ha", ["", "started"])
def test_no_node_is_empty_at_any_step_of_somebody_elses_migration(either_site, ha):
    pve, platform = either_site.pve, either_site.platform()
    guest, pve.migrations, settle, pve.settle = pve.add("web", "pve1", ha=ha), "work", pve.settle, lambda: None
    pve.migrate(guest, "pve5")
    while guest.node == "pve1":
        refuses(platform.occupants, "pve4", match="web is migrating")
        settle()
    assert platform.occupants("pve5") == ["web"]
    for _ in range(3):
        settle()
    assert platform.occupants("pve4") == []


def test_a_task_a_container_or_a_recovery_stops_a_shutdown(site):
    pve, platform = site.pve, site.platform()
    task = pve.start_task("pve5", "vncshell")
    refuses(platform.occupants, "pve5", match="vncshell of root@pam")
    pve.end_task(task)
    pve.add("ct", "pve4", kind="lxc", status="stopped")
    assert platform.occupants("pve4") == ["ct"]
    pve.add("db", "pve1", ha="recovery")
    refuses(platform.occupants, "pve5", match="recovering")


# Trap 4: `OK` is not arrival.


def planned(site, platform, target="pve2", **traits):
    guest = site.pve.add("web", "pve1", **traits)
    return guest, move(site.look(platform), "web", target)


@pytest.mark.parametrize(
    "traits", [{}, {"ha": "started"}, {"ha": "stopped", "status": "stopped"}, {"kind": "lxc", "status": "stopped"}]
)
def test_a_move_returns_only_once_the_guest_has_arrived(either_site, traits):
    guest, planned_move = planned(either_site, platform := either_site.platform(), **traits)
    platform.migrate(planned_move, 60)
    assert (guest.node, guest.lock, guest.ha, either_site.pve.harm) == ("pve2", "", traits.get("ha", ""), [])


@pytest.mark.parametrize("ha", ["", "started"])
def test_the_outcome_is_where_the_guest_is_whatever_the_task_says(site, ha):
    guest, planned_move = planned(site, platform := site.platform(), ha=ha)
    site.pve.migrations = "fail"
    refuses(platform.migrate, planned_move, 60, match="still on pve1: .*QEMU exited with code 1")
    site.pve.migrations, site.pve.loses_replies = "limp", True
    platform.migrate(planned_move, 60)
    assert (guest.node, len(site.pve.commands)) == ("pve2", 2)


@pytest.mark.parametrize("status", ["running", "stopped"])
def test_a_guest_that_stops_in_a_failed_move_is_lost(site, status):
    guest, planned_move = planned(site, platform := site.platform())
    site.pve.migrations = "fail"

    def after_the_request(via, path, parameters, usual):
        guest.status = status if site.pve.commands else "running"
        return usual

    altered(site.pve, after_the_request)
    with pytest.raises(PlatformError, match="still on pve1") as failure:
        platform.migrate(planned_move, 60)
    assert isinstance(failure.value, VmLostError) == (status == "stopped")


def test_an_ha_request_that_timed_out_stays_unsettled_until_it_has_run(site):
    guest, planned_move = planned(site, platform := site.platform(), ha="started")
    site.pve.ha_manager_runs = False
    planned_move = replace(planned_move, started=time.time())
    with pytest.raises(UnsettledMoveError):
        platform.migrate(planned_move, 0.1)
    site.pve.pass_time(3600)
    with pytest.raises(UnsettledMoveError):
        site.platform().recover(planned_move)
    site.pve.ha_manager_runs = True
    site.pve.pass_time(200)
    assert site.platform().recover(planned_move)
    assert guest.node == "pve2"


def test_a_move_that_takes_too_long_is_cancelled(site):
    guest, planned_move = planned(site, platform := site.platform())
    site.pve.migrations = "hang"
    refuses(platform.migrate, planned_move, 0.1, match="was cancelled")
    assert (guest.node, guest.lock, platform.recover(planned_move)) == ("pve1", "", False)
    guest.lock = "migrate"
    refuses(platform.recover, planned_move, match="qm unlock 100")


# Trap 5: Ceph, storage servers and replication targets hold no guests, yet are needed.


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"ceph": ["pve1", "pve4"]}, {"pve1": "ceph", "pve4": "ceph"}),
        ({"ceph": ["pve3", "pve4"]}, {"pve3": "ceph", "pve4": "ceph"}),
        ({"ceph": None}, {f"pve{n}": "ceph-unknown" for n in range(1, 6)}),
        ({"replication": [{"id": "100-0", "guest": 100, "target": "pve4"}]}, {"pve4": "replication-target"}),
        ({"replication": [{"id": "100-0", "guest": 100, "target": "pve4", "disable": 1}]}, {}),
        ({"server": "pve4.example.org"}, {"pve4": "serves-storage"}),
        ({"server": "nas.example.org"}, {"pve4": "serves-storage"}),
        ({"portal": "127.1.0.4:3260"}, {"pve4": "serves-storage"}),
        ({"server": "unknown.example.org"}, {f"pve{n}": "unknown-server" for n in range(1, 6)}),
        ({"server": "127.1.0.99"}, {}),
    ],
)
def test_nodes_that_hold_data_stay_on(site, monkeypatch, change, kept):
    monkeypatch.setattr("powerd.platforms.proxmox.floor.is_loopback", lambda name: False)
    site.pve.add("web", "pve1")
    if change.keys() & {"server", "portal"}:
        site.pve.storages["shared"] |= change
    else:
        vars(site.pve).update(change)
    assert kept_on(site.look()) == kept
    if kept:
        refuses(site.platform().occupants, "pve4", match="Ceph|replication|serve")


# Trap 6: failback and balancers undo moves.


def test_an_ha_guest_goes_only_where_failback_would_leave_it(either_site):
    pve = either_site.pve
    firm, lax = pve.add("firm", "pve1", ha="started"), pve.add("lax", "pve1", ha="started", resource={"failback": 0})
    pve.rules = [{"rule": g.name, "resources": g.sid, "nodes": "pve1:2,pve2:2,pve3:1"} for g in (firm, lax)]
    snapshot = either_site.look(platform := either_site.platform())
    assert (list(barred(snapshot, "firm")), list(barred(snapshot, "lax"))) == (
        ["pve3", "pve4", "pve5"],
        ["pve4", "pve5"],
    )
    refuses(platform.migrate, move(snapshot, "firm", "pve3"), 60, match="first choices of the HA rule firm")
    pve.rules = [{"rule": "pair", "resources": firm.sid, "nodes": "pve1,pve5", "strict": 1}]
    refuses(platform.occupants, "pve5", match="recovery under the HA rule pair")


def test_resource_affinity_pins_and_automatic_rebalancing_refuses_live_mode(site):
    pve = site.pve
    sids = ",".join(pve.add(name, "pve1", ha="started").sid for name in "ab")
    pve.rules = [{"rule": "together", "affinity": "positive", "resources": sids}]
    assert blockers(site.look()) == {"a": "ha_affinity", "b": "ha_affinity"}
    pve.rules[0]["disable"], pve.options["crs"] = 1, {"ha": "dynamic", "ha-auto-rebalance": 1}
    assert site.look(site.platform(read_only=True)).hosts.hold is None
    snapshot = site.look(live := site.platform(mode="live"))
    assert (blockers(snapshot), snapshot.hosts.hold.is_failure) == ({}, True)
    refuses(live.migrate, move(snapshot, "a", "pve2"), 60, match="rebalancing")
    refuses(live.occupants, "pve5", match="rebalancing")
    pve.options, pve.armed_state = {}, "disarmed"
    refuses(live.occupants, "pve5", match="disarmed")


def test_proxlbs_tags_are_honoured(site):
    for name, tags in ("a", "plb_ignore_x"), ("b", "plb_pin_pve1;plb_pin_pve2;plb_affinity_g"), ("c", "plb_affinity_g"):
        site.pve.add(name, "pve1", tags=f"prod;{tags};plb_anti_affinity_{name == 'b'}")
    snapshot = site.look()
    assert (blockers(snapshot), list(barred(snapshot, "b"))) == ({"a": "tagged"}, ["pve3", "pve4", "pve5"])
    assert {together: rows.tolist() for together, rows in snapshot.vms.groups} == {True: [1, 2], False: [0, 2]}


# Trap 7: stopped is not empty.


def test_stopped_guests_and_templates_occupy_their_node(site):
    site.pve.add("template", "pve5", status="stopped", template=True)
    site.pve.add("boots", "pve5", {"onboot": 1}, status="stopped")
    site.pve.add("spare", "pve5", status="stopped", ha="stopped")
    snapshot = site.look()
    assert (snapshot.occupants[4], blockers(snapshot), snapshot.vms.autostart.tolist()) == (3, {}, [False, True, False])
    assert site.platform().occupants("pve5") == ["boots", "spare", "template"]


# Trap 8: moves break backups.


def test_backups_pin_their_guests_and_hold_moves_and_shutdowns(site):
    pve, platform = site.pve, site.platform()
    pve.add("bound", "pve1", pool="prod")
    _, planned_move = planned(site, platform)
    pve.backups = [{"id": "weekly", "node": "pve1", "pool": "prod", "next-run": int(pve.now) + 1800}]
    snapshot = site.look()
    assert (blockers(snapshot), snapshot.hosts.hold) == ({"bound": "node_backup"}, None)
    pve.pass_time(1500)
    assert site.look(platform).hosts.hold.why.code == "backup"
    refuses(platform.migrate, planned_move, 60, match="weekly is due")
    pve.pass_time(310)
    pve.backups[0]["next-run"] += 86400
    assert site.look(platform).hosts.hold.why.code == "backup"  # its task has yet to show
    task = pve.start_task("pve3", "vzdump")
    pve.pass_time(3600)
    site.look(platform)
    refuses(platform.migrate, planned_move, 60, match="backup is running on pve3")
    refuses(platform.occupants, "pve5", match="backup is running on pve3")
    pve.end_task(task)
    assert (site.look(platform).hosts.hold, pve.commands) == (None, [])


# Trap 9: HA and offline moves copy local disks.


@pytest.mark.parametrize("traits", [{"ha": "started"}, {"status": "stopped"}, {"status": "stopped", "kind": "lxc"}])
def test_a_local_disk_that_appeared_after_the_plan_is_never_copied(site, traits):
    guest, planned_move = planned(site, platform := site.platform(), **traits)
    guest.config["unused0"] = "local:100/vm-100-disk-1.raw"
    refuses(platform.migrate, planned_move, 60, match="not on shared storage")
    del guest.config["unused0"]
    guest.in_snapshot = "local:100/vm-100-state.raw"
    refuses(platform.migrate, planned_move, 60, match="shared storage|snapshots")
    assert (list(blockers(site.look())), site.pve.commands) == (["web"], [])


def test_what_ties_a_guest_to_its_node_is_seen_with_read_rights(site):
    ties = {
        "iso": ({"ide2": "local:iso/a.iso,media=cdrom"}, "local_disk"),
        "drive": ({"ide2": "cdrom,media=cdrom"}, "local_disk"),
        "dev": ({"scsi1": "/dev/sdb"}, "local_disk"),
        "tpm": ({"tpmstate0": "local:1/tpm.raw,version=v2.0"}, "local_disk"),
        "pci": ({"hostpci0": "mapping=gpu"}, "host_device"),
        "usb": ({"usb0": "host=1234:5678"}, "host_device"),
        "serial": ({"serial0": "/dev/ttyS0"}, "host_device"),
        "huge": ({"hugepages": "2"}, "host_setting"),
        "free": ({"ide2": "none,media=cdrom", "usb0": "spice", "usb1": "host=spice", "serial0": "socket"}, None),
    }
    for name, (config, _) in ties.items():
        site.pve.add(name, "pve1", config)
    site.pve.add("locked", "pve1", lock="backup")
    site.pve.add("running", "pve1", kind="lxc")
    site.pve.add("mount", "pve1", {"mp0": "/srv,mp=/srv"}, kind="lxc", status="stopped")
    expected = {name: code for name, (_, code) in ties.items() if code}
    expected |= {"locked": "locked", "running": "container", "mount": "local_disk"}
    assert blockers(site.look(site.platform("read", read_only=True))) == expected


def test_a_node_is_barred_for_what_proxmox_does_not_check(either_site):
    pve, (vendor, model, flags) = either_site.pve, either_site.pve.nodes["pve1"].cpu
    pve.nodes["pve2"].bridges, pve.nodes["pve3"].version = ("vmbr1",), "8.1.4"
    pve.nodes["pve4"].cpu, pve.nodes["pve5"].cpu = ("GenuineIntel", "Intel Xeon", flags), (vendor, f"{model} 2", flags)
    pve.storages["pair"] = pve.storages["shared"] | {"nodes": "pve1,pve2,pve3"}
    pve.add("usual", "pve1", {"cpu": "x86-64-v2-AES"})
    pve.add("host", "pve1", {"cpu": "cputype=host,flags=+aes"})
    pve.add("stopped", "pve1", {"cpu": "host", "scsi0": "pair:disk"}, status="stopped")
    snapshot, common = either_site.look(), {"pve2": "lacks_bridge", "pve3": "older_version", "pve4": "other_cpu"}
    assert (barred(snapshot, "usual"), barred(snapshot, "host")) == (common, common | {"pve5": "other_cpu"})
    assert barred(snapshot, "stopped") == {"pve2": "lacks_bridge", "pve4": "lacks_storage", "pve5": "lacks_storage"}
    platform, to_pve5 = either_site.platform(), move(snapshot, "usual", "pve5")
    pve.nodes["pve5"].down_storage = ("shared",)
    refuses(platform.migrate, to_pve5, 60, match="storage shared is not active")
    pve.nodes["pve5"].down_storage, pve.nodes["pve5"].memory = (), GIB // 2
    refuses(platform.migrate, to_pve5, 60, match="only 512 MiB of memory free")


# Trap 10: stale figures look live, and `offline` is not off.


def test_stale_figures_and_an_offline_node_are_unknown_and_keep_their_guests(site):
    pve, platform, restarted = site.pve, site.platform(), site.platform()
    pve.add("a", "pve4", cores=1.5), pve.add("b", "pve5", cores=0.5)
    site.look(platform)
    pve.nodes["pve4"].stalled = True
    pve.crash("pve5")
    pve.calls.clear()
    for seconds in (60, 600):
        pve.pass_time(seconds)
        snapshot = site.look(platform)
        assert (list(snapshot.hosts.problems), snapshot.demand) == ([3, 4], (2.0, 4, 8192))
    restarted.load(platform.dump())
    again = site.look(restarted)
    assert (again.demand, again.vms.names, again.hosts.cores.all()) == (snapshot.demand, ("a", "b"), True)
    assert not [path for via, _, path in pve.calls if "pve5" in via + path]


def test_the_driver_never_takes_offline_for_off(site):
    settings = site.settings()
    driver = Proxmox(settings.hosts[4], site.platform())
    assert driver.status() is Power.ON
    site.pve.crash("pve5")
    assert driver.status() is Power.UNKNOWN
    with pytest.raises(PowerError, match="needs `platform: proxmox`"):
        Proxmox(settings.hosts[4], object()).power_on()


def test_an_endpoint_without_quorum_is_not_believed_but_may_still_wake_a_peer(site):
    pve, platform = site.pve, site.platform()
    pve.nodes["pve1"].cut_off = True
    assert site.look(platform).hosts.readable.tolist() == [False, True, True, True, True]
    pve.crash("pve2"), pve.crash("pve3")
    hosts = site.look(platform).hosts
    assert (hosts.readable.any(), "no quorum" in hosts.problems[4]) == (False, True)
    platform.wake_host("pve2")
    assert pve.nodes["pve2"].phase == "booting"


def test_an_endpoint_that_has_left_the_cluster_is_not_believed(site, new_site):
    endpoints = [site.pve.endpoints[0], *new_site(1).pve.endpoints, site.pve.endpoints[1]]
    site.look(platform := site.platform(proxmox={"endpoints": endpoints}), lambda seen: seen.hosts.readable.all())
    site.pve.crash("pve1")
    assert list(site.look(platform).hosts.problems) == [0]


def test_a_woken_node_is_ready_only_with_its_api_storage_and_ha(site):
    pve, platform, node = site.pve, site.platform(), site.pve.nodes["pve5"]
    pve.add("db", "pve1", ha="started")
    before = site.look(platform).hosts.services[4]
    pve.crash("pve5")
    site.look(platform)
    node.phase = "joining"
    assert "595" in site.look(platform).hosts.problems[4]
    node.phase, node.ha_mode, node.down_storage = "on", "shutdown", ("shared",)
    assert before - site.look(platform, lambda s: s.hosts.readable[4]).hosts.services[4] == {"HA", "storage shared"}
    refuses(platform.open_host, "pve5", match="storage shared")
    node.down_storage = ()
    refuses(platform.open_host, "pve5", match="HA service")


def test_a_woken_node_does_not_wait_for_storage_that_was_removed_or_is_down_everywhere(site):
    pve, platform, restarted = site.pve, site.platform(), site.platform()
    pve.storages |= {"old": pve.storages["shared"], "nas": pve.storages["shared"]}
    before = site.look(platform).hosts.services[4]
    del pve.storages["old"]
    for node in pve.nodes.values():
        node.down_storage = ("nas",)
    restarted.load(platform.dump())
    snapshot = site.look(restarted)
    assert (before - snapshot.hosts.services[4], kept_on(snapshot)) == (set(), {})
    restarted.open_host("pve5")


def test_a_node_that_would_not_be_ready_for_want_of_its_storage_stays_on(site):
    site.pve.nodes["pve4"].down_storage, site.pve.nodes["pve5"].down_storage = ("local",), ("shared",)
    assert kept_on(site.look()) == {"pve5": "storage_down"}
    refuses(site.platform().occupants, "pve5", match="storage shared is not active")


# Replies that were never recorded


def altered(pve, change):
    """`change` is given the node that was asked, the path, the parameters and the usual reply."""
    usual = pve.reply
    pve.reply = lambda via, token, method, path, parameters: change(
        via, path, parameters, usual(via, token, method, path, parameters)
    )


OPTIONAL = ["options", "replication", "backup", "tasks", "config/qdevice", "ha/resources", "ha/status/manager_status"]


@pytest.mark.parametrize("feature", OPTIONAL)
def test_a_feature_that_fails_holds_moves_and_shutdowns_but_hides_no_node(new_site, feature):
    site, reply = new_site(3), (500, "cfs error", None)
    altered(site.pve, lambda via, path, _, usual: reply if path == f"/cluster/{feature}" else usual)
    _, planned_move = planned(site, platform := site.platform(**NO_SPARE))
    snapshot = site.look(platform)
    assert (snapshot.hosts.readable.all(), snapshot.hosts.hold.is_failure) == (True, True)
    assert any(found.level == "failure" and feature in found.text for found in platform.checks(snapshot))
    refuses(platform.occupants, "pve3", match="cfs error")
    refuses(platform.migrate, planned_move, 60, match="cfs error")
    reply = 200, "OK", {"data": None}
    assert (site.look(platform).hosts.hold, platform.occupants("pve3")) == (None, [])


def test_a_field_that_is_null_counts_as_absent(site):
    def nulls(via, path, parameters, usual):
        for row in usual[2]["data"] if path in ("/cluster/status", "/cluster/resources") else ():
            row |= dict.fromkeys(("ip", "lock", "tags", "hastate", "maxdisk", "cpu"))
        return usual

    altered(site.pve, nulls)
    site.pve.add("web", "pve1")
    site.pve.crash("pve5")
    snapshot = site.look()
    assert (list(snapshot.hosts.problems), blockers(snapshot)) == ([4], {})


def test_rights_on_a_path_that_the_listing_omits_are_asked_for(site):
    def omits(via, path, parameters, usual):
        if path == "/access/permissions" and not parameters:
            del usual[2]["data"]["/pool"]
        return usual

    altered(site.pve, omits)
    assert site.platform().occupants("pve5") == []


ALONE = {"data": [{"type": "node", "name": "pve1", "local": 1, "online": 1}]}


@pytest.mark.parametrize(
    ("at", "reply"),
    [
        ("/", (401, "Authentication failed!", None)),
        ("/cluster/status", (200, "OK", ALONE)),
        ("/cluster/status", (200, "OK", {"data": None})),
        ("/cluster/resources", (500, "ipcc_send_rec failed", None)),
        ("/cluster/config/qdevice", (500, "Connection refused", None)),
        ("/nodes/pve5/wakeonlan", (500, "Network is unreachable", None)),
    ],
)
def test_one_broken_endpoint_stops_neither_reads_nor_wakes(site, at, reply):
    altered(site.pve, lambda via, path, _, usual: reply if via == "pve1" and path.startswith(at) else usual)
    site.pve.crash("pve5")
    site.platform().wake_host("pve5")
    site.look(until=lambda seen: seen.hosts.readable[:4].all() and not seen.hosts.hold)


def test_an_endpoint_is_found_behind_many_that_are_silent(new_site):
    site = new_site(16)
    for node in list(site.pve.nodes.values())[:15]:
        node.hung = True
    assert site.platform(timeouts={"read": 18}).is_online("pve16")


def test_a_read_is_sent_again_if_its_connection_was_closed(site):
    closing = ["/nodes/pve5/qemu"]

    def closes(via, path, parameters, usual):
        if path in closing:
            raise ConnectionResetError(closing.pop())
        return usual

    altered(site.pve, closes)
    assert (site.platform().occupants("pve5"), closing) == ([], [])


def test_a_backup_server_that_is_off_stops_no_move(site):
    def hangs(via, path, parameters, usual):
        return (595, "timeout", None) if path == "/nodes/pve2/storage" and "content" not in parameters else usual

    altered(site.pve, hangs)
    guest, planned_move = planned(site, platform := site.platform())
    platform.migrate(planned_move, 60)
    assert guest.node == "pve2"


@pytest.mark.parametrize(("mode", "sleepers"), [("active", 0), ("shutdown", 1)])
def test_without_resources_ha_needs_a_margin_only_while_its_service_runs(new_site, mode, sleepers):
    site, status = new_site(3), {"data": {"lrm_status": {"pve1": {"state": "active", "mode": mode}}}}
    altered(site.pve, lambda via, path, _, usual: (200, "OK", status) if path.endswith("manager_status") else usual)
    assert may_sleep(site.look(site.platform(**NO_SPARE))) == sleepers


def test_a_node_that_is_in_no_cluster_is_read_and_stays_on(new_site):
    snapshot = new_site(1).look()
    assert (snapshot.hosts.readable.all(), kept_on(snapshot)) == (True, {"pve1": "indispensable"})


# The rest


def test_a_container_counts_with_its_peak_and_a_move_does_not_zero_a_vm(site):
    pve, platform = site.pve, site.platform()
    container = pve.add("ct", "pve1", kind="lxc", vcpus=16, memory=64 * GIB, used=2 * GIB, cores=1.5)
    vm = pve.add("web", "pve2", cores=1.0)
    site.look(platform)
    container.used, container.cores, vm.started = GIB, 0.5, pve.now
    pve.publish()
    vms = site.look(platform).vms
    assert (vms.memory_mib.tolist(), vms.vcpus.tolist(), vms.cpu.tolist()) == ([2048, 4096], [2, 2], [0.5, 1.0])


@pytest.mark.parametrize(
    ("me", "node"),
    [
        (Identity("pve3", frozenset(), frozenset()), 2),
        (Identity("other", frozenset({"40f7ab7c0e1046109ba0000000000100"}), frozenset()), 0),
        (Identity("other", frozenset(), frozenset({"bc:24:11:00:00:65"})), 1),
        (Identity("ct", frozenset(), frozenset()), 1),
    ],
)
def test_it_knows_the_node_or_guest_that_powerd_runs_in(site, monkeypatch, me, node):
    monkeypatch.setattr(Identity, "of_this_machine", lambda: me)
    site.pve.add("vm", "pve1"), site.pve.add("ct", "pve2", kind="lxc")
    assert site.look().hosts.runs_powerd.nonzero()[0].tolist() == [node]


def test_a_steady_tick_makes_five_calls_and_later_only_a_few_more(site):
    for number in range(60):
        site.pve.add(f"vm{number}", f"pve{1 + number % 5}")
    site.look(platform := site.platform(proxmox={"endpoints": site.pve.endpoints[:1]}))
    counts = []
    for seconds in (60, 60, 7200, 60):
        site.pve.calls.clear()
        site.pve.pass_time(seconds)
        platform.observe(site.pve.now)
        wait_until(lambda: all(job.done() for job in platform._reader.inspector._jobs.values()))
        counts.append(len(site.pve.calls))
    assert counts[:2] == [5, 5]
    assert counts[3] <= 13 < counts[2] <= 25


def test_a_hung_node_holds_up_neither_the_read_nor_the_other_nodes(site):
    pve = site.pve
    site.look(platform := site.platform(timeouts={"read": 200}))
    pve.nodes["pve1"].hung, pve.proxy_seconds = True, 200
    pve.add("new", "pve1"), pve.add("web", "pve2")
    snapshot = wait_until(lambda: (seen := platform.observe(pve.now)) and "web" not in blockers(seen) and seen)
    assert (blockers(snapshot), snapshot.hosts.readable.all()) == ({"new": "uninspected"}, True)
    assert not platform._reader.inspector._jobs["pve1"].done()


def test_tls_is_verified_and_the_secret_is_never_told(site):
    other = str(site.pve.ca_file.with_name("other-ca.pem"))
    for section in {"ca_file": other}, {"ca_file": None}:
        assert "is not trusted" in site.look(site.platform(proxmox=section)).hosts.problems[0]
    assert site.pve.calls == []
    assert "refused the token powerd@pve!wrong" in site.look(site.platform("wrong")).hosts.problems[0]
    platform = site.platform()
    (site.folder / "pve-secret").write_text(f"{SECRET} \N{EN DASH}")
    assert "one word" in (problem := site.look(platform).hosts.problems[0])
    assert SECRET not in problem


@pytest.mark.parametrize(
    "section", [{"token": f"a@pve!b={SECRET}"}, {"endpoints": ["http://a"]}, {"endpoints": []}, {"password_file": None}]
)
def test_a_wrong_section_is_refused_without_its_secret(site, section):
    with pytest.raises(BadInputError, match="proxmox") as refused:
        site.settings(proxmox=section)
    assert SECRET not in str(refused.value)


def test_a_node_without_the_right_wake_address_stays_on(site):
    site.pve.nodes["pve1"].mac = None
    hosts = [{"name": f"pve{n}", "power": {"driver": "proxmox", "mac": f"02:00:00:00:00:0{n * n}"}} for n in (1, 2)]
    assert kept_on(site.look(site.platform(hosts=hosts))) == {"pve1": "no-wake-address", "pve2": "other-wake-address"}


def test_a_worker_is_started_and_stopped(site):
    site.pve.tokens["live"] += ("VM.PowerMgmt",)
    guest, platform = site.pve.add("worker", "pve1", status="stopped"), site.platform()
    for on, status in (True, "running"), (True, "running"), (False, "stopped"):
        platform.switch_worker("pve1", "100", on)
        assert guest.status == status
    assert len(site.pve.tasks) == 2
