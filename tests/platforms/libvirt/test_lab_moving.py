import pickle
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from powerd.errors import PlatformError, VmLostError
from powerd.platforms.polling import in_background
from tests.lab.waiting import wait_until
from tests.platforms.libvirt.conftest import barred, blockers, disk, look, move, qcow2

pytestmark = pytest.mark.lab

MIGRATE = """
import pickle, sys
from powerd.platforms.libvirt.platform import LibvirtPlatform
settings, move = pickle.load(sys.stdin.buffer)
LibvirtPlatform(settings, read_only=False).migrate(move, 120)
"""
DIE_AT_EVENT = """
import os, sys
from powerd.platforms.libvirt.connection import api, connect
fatal = getattr(api, f"VIR_DOMAIN_EVENT_{sys.argv[2]}")
watch = connect(sys.argv[1], read_only=True, silence=60)
watch.domainEventRegister(lambda _c, _d, event, *_: event == fatal and os._exit(9), None)
"""


def facts(lab, host, name):
    lines = [line.split(":", 1) for line in lab.virsh(host, "dominfo", name).splitlines() if ":" in line]
    found = {key: value.strip() for key, value in lines}
    return found["Persistent"], found["Autostart"]


@contextmanager
def crashing(lab, planned):
    """Another process makes the move, and is killed at the end of the block."""
    with subprocess.Popen([sys.executable, "-c", MIGRATE], stdin=subprocess.PIPE) as process:
        pickle.dump((lab.settings().for_pool("default"), planned), process.stdin)
        process.stdin.close()
        try:
            yield
        finally:
            process.kill()


def endless(lab):
    lab.guest("host1", "web", "dirty")
    lab.virsh("host1", "migrate-setspeed", "web", "1")


def test_a_moved_vm_keeps_its_row_persistence_and_autostart(lab, platform):
    lab.guest("host1", "auto")
    lab.guest("host1", "plain")
    lab.define("host1", "transient", disk(lab.folder / "idle.img", read_only=True), transient=True)
    cautious = platform()
    held = look(cautious)
    assert blockers(held) == {"transient": "transient"}
    with pytest.raises(PlatformError, match="it is transient"):
        cautious.migrate(move(held, "transient", "host2"), 60)
    pool = platform({"libvirt.move_transient": True})
    before = look(pool)
    lab.virsh("host1", "autostart", "auto")
    for name in before.vms.names:
        pool.migrate(move(before, name, "host2"), 60)
    assert lab.guests("host1") == {}
    assert lab.guests("host2") == {"auto": "running", "plain": "running", "transient": "running"}
    assert facts(lab, "host2", "auto") == ("yes", "enable")
    assert facts(lab, "host2", "plain") == ("yes", "disable")
    assert facts(lab, "host2", "transient") == ("no", "disable")
    after = look(pool)
    assert after.vms.ids is before.vms.ids
    assert after.vms.host.tolist() == [1, 1, 1]
    assert not blockers(after)
    assert pool.recover(move(before, "auto", "host2"))


def test_what_changed_since_the_plan_stops_a_move(lab, platform):
    lab.guest("host1", "web")
    pool = platform()
    snapshot = look(pool)
    lab.define("host2", "web", start=False)
    with pytest.raises(PlatformError, match="host2 cannot take it: it has another VM named web"):
        pool.migrate(move(snapshot, "web", "host2"), 60)
    lab.virsh("host1", "attach-device", "web", "/dev/stdin", "--config", stdin=disk("/srv/x.img", drive="vdb"))
    with pytest.raises(PlatformError, match="writable local disk, /srv/x"):
        pool.migrate(move(snapshot, "web", "host3"), 60)
    lab.virsh("host1", "destroy", "web")
    with pytest.raises(PlatformError, match="has shut down"):
        pool.migrate(move(snapshot, "web", "host3"), 60)
    assert lab.guests("host3") == {}


def test_a_folder_wrongly_called_shared_is_still_not_migrated_live(lab, platform, tmp_path):
    lab.define("host1", "web", qcow2(tmp_path / "vm.qcow2"))
    pool = platform({"libvirt.shared_paths": [str(tmp_path)]})
    with pytest.raises(PlatformError, match="Unsafe migration"):
        pool.migrate(move(look(pool), "web", "host2"), 60)
    assert lab.where("web") == {"host1": "running"}


def test_a_shut_off_vm_moves_only_to_a_host_that_shows_its_very_disk(lab, platform, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    for host in ("host1", "host2"):
        lab.virsh(host, "pool-create-as", "shared", "dir", "--target", shared)
        lab.virsh(host, "pool-create-as", "own", "dir", "--target", "/var/tmp")
        lab.virsh(host, "vol-create-as", "own", "lookalike.img", "1M")
    lab.define("host1", "web", qcow2(shared / "vm.qcow2"), start=False)
    lab.define("host1", "lookalike", disk("/var/tmp/lookalike.img"), start=False)
    lab.virsh("host1", "pool-refresh", "shared")
    lab.virsh("host1", "autostart", "web")
    assert blockers(look(platform())) == {"web": "local_disk", "lookalike": "local_disk"}

    pool = platform({"libvirt.shared_paths": [str(shared), "/var/tmp"]})
    snapshot = look(pool)
    assert barred(snapshot, "web") == {"host3": "lacks_storage_pool"}
    with pytest.raises(PlatformError, match="does not have the same /var/tmp/lookalike"):
        pool.migrate(move(snapshot, "lookalike", "host2"), 60)
    pool.migrate(move(snapshot, "web", "host2"), 60)
    assert lab.where("web") == {"host2": "shut off"}
    assert lab.where("lookalike") == {"host1": "shut off"}
    assert facts(lab, "host2", "web") == ("yes", "enable")


def test_a_migration_that_does_not_converge_is_counted_once_and_aborted(lab, platform):
    endless(lab)
    pool, bystander = platform(), platform(read_only=True)
    planned = move(look(pool), "web", "host2")
    migration = in_background(lambda: pool.migrate(planned, 5))
    during = wait_until(lambda: (seen := look(pool)).vms.incoming and seen)
    assert (during.vms.names, during.vms.host[0], during.vms.incoming) == (("web",), 0, {0: 1})
    assert during.occupants.tolist() == [1, 1, 0]
    assert not blockers(during)
    assert blockers(look(bystander)) == {"web": "on_two_hosts"}
    with pytest.raises(PlatformError, match="within 5 s and was aborted"):
        migration.result(60)
    wait_until(lambda: lab.where("web") == {"host1": "running"})


def test_a_paused_vm_stays_since_qemu_would_crash_if_it_had_arrived_paused(lab, platform):
    lab.guest("host1", "web")
    pool = platform()
    planned = move(look(pool), "web", "host2")
    lab.virsh("host1", "suspend", "web")
    with pytest.raises(PlatformError, match="it is paused"):
        pool.migrate(planned, 60)
    assert blockers(look(pool)) == {"web": "vm_paused"}
    assert lab.where("web") == {"host1": "paused"}
    lab.virsh("host1", "resume", "web")
    pool.migrate(planned, 60)
    assert lab.where("web") == {"host2": "running"}


@pytest.mark.parametrize("crashes", [True, False])
def test_a_vm_that_crashes_in_its_move_is_lost_and_one_that_a_person_stops_is_not(lab, platform, crashes):
    endless(lab)
    pool = platform()
    planned = move(look(pool), "web", "host2")
    migration = in_background(lambda: pool.migrate(planned, 120))
    wait_until(lambda: "web" in lab.guests("host2"))
    if crashes:
        lab.kill_guest("host1", "web")
    else:
        lab.virsh("host1", "destroy", "web")
    with pytest.raises(PlatformError) as failure:
        migration.result(100)
    assert isinstance(failure.value, VmLostError) == crashes


def test_a_vm_runs_on_when_its_target_loses_power(lab, platform):
    endless(lab)
    pool = platform()
    planned = move(look(pool), "web", "host2")
    migration = in_background(lambda: pool.migrate(planned, 120))
    wait_until(lambda: "web" in lab.guests("host2"))
    lab.switch("host2", on=False)
    with pytest.raises(PlatformError):
        migration.result(100)
    assert not pool.recover(planned)
    assert lab.where("web") == {"host1": "running"}


def test_a_crash_in_the_middle_of_a_migration_leaves_the_vm_where_it_was(lab, platform):
    endless(lab)
    pool = platform()
    planned = move(look(pool), "web", "host2")
    with crashing(lab, planned):
        wait_until(lambda: "web" in lab.guests("host2"))
    assert not pool.recover(planned)
    wait_until(lambda: lab.where("web") == {"host1": "running"})


@pytest.mark.parametrize(("host", "event"), [("host1", "SUSPENDED"), ("host2", "RESUMED")])
def test_a_crash_during_the_hand_over_leaves_one_running_copy(lab, platform, host, event):
    lab.guest("host1", "web")
    lab.virsh("host1", "autostart", "web")
    pool = platform()
    planned = move(look(pool), "web", "host2")
    work = pickle.dumps((lab.settings().for_pool("default"), planned))
    crashed = subprocess.run([sys.executable, "-c", DIE_AT_EVENT + MIGRATE, lab.uris[host], event], input=work)
    assert crashed.returncode == 9
    home = "host2" if pool.recover(planned) else "host1"
    wait_until(lambda: lab.where("web") == {home: "running"}, 10, explain=lambda: lab.where("web"))
    assert facts(lab, home, "web") == ("yes", "enable")


def test_a_vm_left_paused_is_resumed_only_once_the_target_shows_that_it_never_ran_there(lab, platform):
    endless(lab)
    pool = platform({"timeouts.read": 2})
    planned = move(wait_until(lambda: (seen := look(pool)).hosts.readable.all() and seen), "web", "host2")
    with crashing(lab, planned):
        wait_until(lambda: "Data processed" in lab.virsh("host1", "domjobinfo", "web"))
        lab.freeze("host2")
        lab.virsh("host1", "migrate-setspeed", "web", "10000")
        wait_until(lambda: lab.guests("host1") == {"web": "paused"})
        time.sleep(1)  # for the source to report that it has sent everything
    with pytest.raises(PlatformError):
        pool.recover(planned)
    assert lab.guests("host1") == {"web": "paused"}
    lab.switch("host2", on=False)
    lab.switch("host2", on=True)
    assert not platform().recover(planned)
    assert lab.where("web") == {"host1": "running"}


def test_recovery_finishes_a_move_that_had_all_but_ended(lab, platform):
    lab.guest("host1", "web")
    lab.virsh("host1", "autostart", "web")
    pool = platform()
    planned = move(look(pool), "web", "host2")
    lab.virsh("host1", "migrate", "--live", "--persistent", "web", lab.uris["host2"])
    assert lab.where("web") == {"host1": "shut off", "host2": "running"}
    assert pool.recover(planned)
    assert pool.recover(planned)
    assert lab.where("web") == {"host2": "running"}
    assert facts(lab, "host2", "web") == ("yes", "enable")
    lab.switch("host2", on=False)
    with pytest.raises(PlatformError, match="host2"):
        pool.recover(planned)


def test_a_worker_is_started_or_resumed(lab, platform):
    lab.define("host1", "worker", disk(lab.folder / "idle.img", read_only=True), start=False)
    pool = platform()
    worker = look(pool).vms.ids[0]
    pool.switch_worker("host1", worker, on=False)
    pool.switch_worker("host1", worker, on=True)
    lab.virsh("host1", "suspend", "worker")
    pool.switch_worker("host1", worker, on=True)
    assert lab.where("worker") == {"host1": "running"}
