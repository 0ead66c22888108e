"""The Debian package under real systemd. The commands come from docs/install.md, word for word."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from powerd.cli.main import COMMANDS
from powerd.errors import EXTRAS
from tests.lab.debian import PASSWORD, debian_site
from tests.lab.fixtures import HERE, lab  # noqa: F401
from tests.lab.systemd import PROJECT
from tests.power.rigs import need

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

RELEASE = "bc291aa"
CONFIG = "/etc/powerd/config.yaml"


def documented(heading):
    """The lines of the first block of commands under that heading."""
    section = (PROJECT / "docs/install.md").read_text().partition(f"# {heading}\n")[2]
    return re.search(r"(?s)```sh\n(.*?)\n```", section)[1].splitlines()


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """POWERD_DEB names one that is built already."""
    need("dpkg-deb", "make", "ar", "sshd", "dbus-daemon", "man")
    if "POWERD_DEB" in os.environ:
        return Path(os.environ["POWERD_DEB"])
    if subprocess.run(["/usr/bin/python3", "-Ic", "import libvirt, pip"], capture_output=True).returncode:
        pytest.skip("building needs python3-pip and python3-libvirt")
    run("make", "deb", f"DIST={(folder := tmp_path_factory.mktemp('dist'))}", cwd=PROJECT)
    [built] = folder.glob("powerd_*.deb")
    return built


@pytest.fixture
def site(package, lab, tmp_path):  # noqa: F811
    lab.guest("host1", "web")
    with debian_site(tmp_path, lab) as site:
        site.home = tmp_path / "home"
        shutil.copy(package, site.home)
        yield site
    shutil.rmtree(site.home)


def make_newer(package, folder):
    """Only its version changes, which takes no second build."""
    run("dpkg-deb", "--control", package, folder)
    (folder / "control").write_text(re.sub("(?m)^(Version: .*)", r"\1+1", (folder / "control").read_text()))
    run("tar", "--zstd", "-cf", archive := folder.with_name("control.tar.zst"), "-C", folder, ".")
    run("ar", "r", package, archive)


def live_settings(site, power):
    """With the lab's short waits. kvm3 is the one host that may sleep."""
    tree = yaml.safe_load(
        (HERE / "config.yaml").read_text().partition("\nhosts:")[0].replace("@DIR@", "/var/lib/powerd")
    )
    login = {"driver": "ipmi", "address": "{name}-bmc", "username": "powerd", "cipher": 3}
    tree["host_defaults"] = {"uri": "qemu+ssh://powerd@{name}/system", "boot_time": 10, "power": login | power}
    tree["hosts"] = [{"name": "kvm[1-2]", "always_on": True}, {"name": "kvm3"}]
    site.machine.path(CONFIG).write_text(yaml.safe_dump(tree))


def await_log(site, text):
    """Since the daemon last started."""
    run_id = f"_SYSTEMD_INVOCATION_ID={site.machine.show('InvocationID')}"
    site.machine.wait_until(lambda: text in site.machine.run("journalctl", "--output=cat", run_id))


def check_contents(site):
    machine = site.machine
    assert machine.show("ActiveState") == machine.show("ActiveState", "powerd-rescue.timer") == "inactive"
    assert machine.show("UnitFileState") == machine.show("UnitFileState", "powerd-rescue.timer") == "disabled"
    site.type(f"/usr/lib/powerd/bin/python -c 'import {', '.join(module for module, _ in EXTRAS.values())}'")
    site.type("powerd-slurm-resume --help; powerd-slurm-suspend --help")
    # The checkout, the tests' Python, and the folder that the files were put together in.
    paths = (f"{PROJECT}/powerd/", f"{PROJECT}/.venv/", f"{sys.base_prefix}/", "/staging/usr/lib/powerd/")
    builder = shlex.join(f"-e{path}" for path in paths if not path.startswith("/usr/"))
    assert site.type(f"grep -rlF {builder} /usr/lib/powerd /usr/lib/systemd/system", status=1) == ""
    manual = site.type("MANWIDTH=200 man --warnings powerd")
    assert "--accept-host-keys" in manual and "warning:" not in manual
    assert [name for name in COMMANDS if f"powerd {name}\n" not in manual] == []
    complete = ". /usr/share/bash-completion/completions/powerd; COMP_WORDS=({}); COMP_CWORD=$((${{#COMP_WORDS[@]}}-1))"
    complete += '; _powerd powerd "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}"'
    assert site.type(complete.format("powerd --config x doc")) == "doctor"
    assert site.type(complete.format("powerd wake kvm1 --as")) == "--asleep"


def check_host_keys_without_a_terminal(site):
    known = site.machine.path("/var/lib/powerd/.ssh/known_hosts")
    first, second, third = known.read_text().splitlines(keepends=True)
    changed = "kvm1 " + third.partition(" ")[2].strip()
    known.write_text(changed)
    site.type(f"mkdir -p .ssh; echo {second.strip()} >.ssh/known_hosts")
    assert "record the SSH host keys of kvm3," in site.type("powerd init")
    site.type("powerd init --accept-host-keys")
    assert known.read_text() == f"{changed}\n{second}{third}"
    known.write_text(first + second + third)


def check_that_root_gets_only_the_services_access(site):
    # Its user can read this file, and the sandbox hides it.
    site.type("cp -p /etc/powerd/bmc-password /home")
    hidden = (
        "cd /etc/powerd; powerd doctor --config config.yaml --set host_defaults.power.password_file=/home/bmc-password"
    )
    assert "/home/bmc-password: Permission denied" in site.type(hidden, status=1)
    site.type("mkdir /etc/systemd/system/powerd.service.d")
    drop_in = site.machine.path("/etc/systemd/system/powerd.service.d/own.conf")
    drop_in.write_text("[Service]\n# ProtectHome=yes\nProtectHome = \\\n  read-only\nReadWritePaths=%S/powerd\n")
    site.type(f"systemctl daemon-reload; {hidden}")
    drop_in.write_text("[Service]\nUser=absent\n")
    assert "the service's access is not proved" in site.type("systemctl daemon-reload; powerd doctor", status=1)
    drop_in.unlink()
    site.type("systemctl daemon-reload")
    said = site.type(f"chmod 600 {CONFIG}; powerd wake --all; chmod 644 {CONFIG}")
    assert "going on as root" in said and "3 already on" in said

    # Root has no key.
    site.type("powerd drain kvm3 --wait; powerd resume kvm3 --wait")
    assert "no host '$HOME%h'" in site.type("powerd wake '$HOME%h'", status=2)
    with site.terminal("powerd doctor --cycle kvm3") as terminal:
        terminal.await_text("[y/N]")
        os.kill(int(run("pgrep", "-P", terminal.process.pid)), signal.SIGINT)
        assert terminal.await_status() != 0
    assert "powerd-command" not in site.type("systemctl list-units --all")


def test_from_nothing_to_dry_run_then_an_upgrade_a_removal_and_a_purge(site, lab, package, tmp_path):  # noqa: F811
    machine = site.machine
    install, init, on_hosts, doctor, start = documented("From nothing to dry-run")
    assert on_hosts.startswith("#")
    site.type("mkdir /var/lib/powerd; touch /var/lib/powerd/left-by-root")
    site.type(install)
    check_contents(site)

    with site.terminal(f"umask 077; {init}") as terminal:
        terminal.answer("May powerd move VMs?", "")
        terminal.answer("the BMC password", PASSWORD)
        terminal.await_text("Do they match?")
        [line] = re.findall("(?m)^.*authorized_keys.*$", terminal.screen)
        for host in ("kvm1", "kvm2", "kvm3", "kvm3"):
            fingerprint = site.on_host(host, line).split()[1]
            assert f"{fingerprint} {host} " in terminal.screen
        terminal.answer("Do they match?", "y")
        assert terminal.await_status() == 0 and PASSWORD not in terminal.screen
    assert site.on_host("kvm3", "grep -c restrict ~powerd/.ssh/authorized_keys") == "1"
    check_host_keys_without_a_terminal(site)
    site.type("printf 'timestamp,cpu\\n' >t.csv; for n in 4 3 2; do echo $(date +%s -d -${n}hour),1; done >>t.csv")
    site.type("umask 077; powerd import t.csv")
    checked = site.type(doctor)
    for text in ("as powerd, inside the service's sandbox", "3 hosts answered", "3 hosts can be switched"):
        assert text in checked
    assert "failure" not in site.type("powerd doctor --notify --set 'notify.urls=[syslog://]'").replace(
        "failures: 0", ""
    )
    site.type(start)
    machine.wait_until(lambda: machine.show("StatusText").startswith("dry-run: no change"))
    assert site.type("systemctl is-enabled powerd-rescue.timer") == "enabled"
    assert machine.show("NeedDaemonReload") == "no"
    assert "kvm3" in site.type("powerd status")
    assert site.type("find /var/lib/powerd ! -user powerd") == ""
    check_that_root_gets_only_the_services_access(site)
    assert lab.power_log() == []

    live_settings(site, {"password_file": "bmc-password"})
    site.type("systemctl reload powerd")
    await_log(site, "kvm3 is asleep")
    old_process = machine.show("MainPID")
    make_newer(site.home / package.name, tmp_path / "control")
    site.type("mkdir /var/backups/powerd; cd /var/backups/powerd; touch 10_opt.db 11_a.db 12_b.db 13_c.db")
    site.type(*documented("Upgrade"))
    assert machine.show("MainPID") not in ("0", old_process)
    await_log(site, "no change")
    assert re.search("kvm3 +asleep", site.type("powerd status"))
    *earlier, copy = site.type("ls /var/backups/powerd").split()
    assert earlier == ["10_opt.db", "12_b.db", "13_c.db"]
    assert "asleep" in site.type(f"sqlite3 /var/backups/powerd/{copy} 'select * from hosts'")
    assert lab.power_log() == [("host3", "shutdown 1")]

    (site.home / "older").mkdir()
    shutil.copy(package, site.home / "older/powerd_OLD.deb")
    site.type("\n".join(documented("Roll back")).replace("TIME_OLD.db", copy))
    assert not site.type("dpkg-query -W powerd").endswith("+1")
    assert len(site.type("ls /var/backups/powerd").split()) == 5, "a rollback deletes no copy"
    await_log(site, "kvm3 is asleep")
    cycle = [("host3", "shutdown 1"), ("host3", "power 1")]
    assert lab.power_log() == [*cycle, cycle[0]]

    site.type("powerd pause kvm3")
    site.bmcs["kvm3"].kill()
    assert "still asleep: kvm3" in site.type("apt-get remove -y powerd", status=100)
    assert machine.show("ActiveState") == machine.show("ActiveState", "powerd-rescue.timer") == "active"
    site.start_bmc("kvm3")
    assert "kvm3: ready" in site.type(f"echo 'hosts: [' >{CONFIG}; apt-get remove -y powerd")
    assert lab.power_log() == 2 * cycle
    assert machine.show("ActiveState") == machine.show("ActiveState", "powerd-rescue.timer") == "inactive"
    assert site.type("find /etc/systemd /usr/lib -maxdepth 3 -name 'powerd*' ! -name '*.d'") == ""
    assert machine.path("/var/lib/powerd/powerd.db").exists() and machine.path(CONFIG).exists()
    assert PASSWORD not in site.type("journalctl; cat /var/log/apt/term.log")
    site.type("apt-get purge -y powerd")
    assert site.type("find /etc /var/lib /var/backups -maxdepth 1 -name powerd") == ""


def install_in_opt(site):
    """As the released docs/service.md says, but with the tests' libraries. Without that commit, it takes this tree."""
    (source := site.home / "checkout").mkdir()
    wanted = ["powerd", "migrations", "systemd", "pyproject.toml", "README.md"]
    released = subprocess.run(["git", "archive", RELEASE, *wanted], cwd=PROJECT, capture_output=True).stdout
    run("tar", "-xC", source, input=released or run("tar", "-c", *wanted, cwd=PROJECT))
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    site.type(f"""cd checkout
        python3 -m venv --without-pip /opt/powerd
        python3 -m pip --python /opt/powerd/bin/python install --no-deps --no-index dist/*.whl
        echo /opt/packages >$(echo /opt/powerd/lib/*/site-packages)/libraries.pth
        ln -s /opt/powerd/bin/powerd /usr/local/bin/
        install -D -m 644 systemd/powerd.sysusers /etc/sysusers.d/powerd.conf
        systemd-sysusers
        install -d -o powerd -g powerd -m 750 /var/lib/powerd
        install -m 644 systemd/*.service $(find systemd -name '*.timer') /etc/systemd/system/
        install -d -m 700 /etc/credstore; printf %s {shlex.quote(PASSWORD)} >/etc/credstore/bmc
        runuser -u powerd -- ssh-keygen -t ed25519 -N '' -f /var/lib/powerd/.ssh/id_ed25519
        runuser -u powerd -- sh -c 'ssh-keyscan kvm1 kvm2 kvm3 >~/.ssh/known_hosts'
        mkdir /etc/powerd
        # The released unit cannot run SSH without the first.
        printf 'SystemCallFilter=capset\\nSupplementaryGroups=adm \\\\\\n  mail\\n' >>/etc/systemd/system/powerd.service
        systemctl daemon-reload""")
    key = site.type("cat /var/lib/powerd/.ssh/id_ed25519.pub")
    for host in ("kvm1", "kvm2", "kvm3"):
        site.on_host(host, "useradd -mp '*' -G libvirt powerd; mkdir ~powerd/.ssh")
        site.on_host(host, f"echo {key} >~powerd/.ssh/authorized_keys")


def test_it_takes_over_from_the_release_in_opt_while_a_host_sleeps_and_can_be_rolled_back(site, lab):  # noqa: F811
    if site.type("python3 -V").split(".")[1] != str(sys.version_info.minor):
        pytest.skip("the tests' libraries are for another Python than the distribution's")
    machine, [upgrade] = site.machine, documented("Upgrade")
    install_in_opt(site)
    live_settings(site, {"password_credential": "bmc"})
    site.type("systemctl enable --now powerd")
    await_log(site, "kvm3 is asleep")

    plugin = "$(echo /opt/powerd/lib/*/site-packages)/mine-1.dist-info"
    site.type(f"mkdir {plugin}; echo '[powerd.selectors]' >{plugin}/entry_points.txt")
    assert "--target /usr/local/lib/powerd mine" in site.type(upgrade, status=100)
    site.type(f"mkdir -p /usr/local/lib/powerd; mv {plugin} /usr/local/lib/powerd")

    site.type(upgrade)
    await_log(site, "no change")
    assert site.type(f"ps -o args= -p {machine.show('MainPID')}").startswith("/usr/lib/powerd/bin/python")
    assert (machine.show("UnitFileState"), machine.show("SupplementaryGroups")) == ("enabled", "adm mail")
    assert machine.show("FragmentPath", "powerd-rescue") == "/usr/lib/systemd/system/powerd-rescue.service"
    assert machine.show("ActiveState", "powerd-rescue.timer") == "active"
    assert site.type("realpath /opt/powerd/bin/powerd-slurm-resume") == "/usr/lib/powerd/bin/powerd-slurm-resume"
    assert re.search("kvm3 +asleep", site.type("powerd status"))
    assert lab.power_log() == [("host3", "shutdown 1")]
    # Root has no key, and only root can read the credential.
    assert "kvm3: ready" in site.type("powerd wake kvm3 --wait --hold 1h")

    site.type("\n".join(documented("Back to /opt/powerd")))
    await_log(site, "no change")
    assert site.type(f"ps -o args= -p {machine.show('MainPID')}").startswith("/opt/powerd/bin/python")
    site.type("apt-get purge -y powerd")
    assert machine.path("/var/lib/powerd/powerd.db").exists() and machine.path(CONFIG).exists()
