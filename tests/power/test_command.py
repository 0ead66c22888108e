from pathlib import Path

import pytest

from powerd.cluster.states import Power
from powerd.errors import PowerError
from tests.lab.waiting import wait_until
from tests.power.rigs import gateway

BASE = {"driver": "command", "on": ["true"], "shutdown": ["true"]}


@pytest.mark.parametrize(
    ("printed", "power"), [("ON", Power.ON), (" 1 ", Power.ON), ("Off", Power.OFF), ("false", Power.OFF)]
)
def test_status_reads_the_usual_words(printed, power):
    assert gateway(BASE | {"status": ["echo", printed]}).status() is power


@pytest.mark.parametrize("printed", ['{"on": false}', "", "not on", "connection refused"])
def test_other_output_is_never_guessed_at(printed):
    with pytest.raises(PowerError, match="neither on_pattern nor off_pattern"):
        gateway(BASE | {"status": ["echo", printed]}).status()


def test_patterns_read_any_other_output():
    patterns = {"on_pattern": '"on": true', "off_pattern": '"on": false'}
    assert gateway(BASE | patterns | {"status": ["echo", '{"on": false}']}).status() is Power.OFF


def test_watts_are_a_number():
    assert gateway(BASE | {"watts": ["echo", "81.5 W"]}).watts() == 81.5
    with pytest.raises(PowerError, match="not a number"):
        gateway(BASE | {"watts": ["echo", "nan"]}).watts()


def test_no_shell_reads_arguments_or_the_host_name(tmp_path):
    record = ["sh", "-c", f'echo "$POWERD_HOST $0" >{tmp_path}/seen', "$(echo a); b"]
    gateway(BASE | {"on": record}, name="`echo c`").power_on()
    assert (tmp_path / "seen").read_text() == "`echo c` $(echo a); b\n"


def test_without_a_status_a_failed_command_is_not_repeated(tmp_path):
    switch = gateway(BASE | {"on": ["sh", "-c", f"echo press >>{tmp_path}/seen; exit 3"]})
    assert switch.status() is Power.UNKNOWN
    with pytest.raises(PowerError, match="exit status 3"):
        switch.power_on()
    assert (tmp_path / "seen").read_text() == "press\n"


def test_off_stands_in_for_shutdown_only_with_always_cut_power(tmp_path):
    plug = {"driver": "command", "on": ["true"], "off": ["touch", str(tmp_path / "cut")]}
    with pytest.raises(ValueError, match=r"give a `shutdown` command.*always_cut_power: true"):
        gateway(plug)
    with pytest.raises(PowerError, match="no `shutdown` command"):
        gateway(plug | {"force_off": True}).shut_down()
    gateway(plug | BASE | {"force_off": True}).shut_down()
    assert not (tmp_path / "cut").exists()
    gateway(plug | {"always_cut_power": True}).shut_down()
    assert (tmp_path / "cut").exists()


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"force_off": True}, "force_off needs an `off`"),
        ({"always_cut_power": True, "shutdown": None}, "always_cut_power needs an `off`"),
        ({"always_cut_power": True, "off": ["true"]}, "remove one of the two"),
    ],
)
def test_a_cut_that_could_not_work_as_written_is_refused(keys, complaint):
    with pytest.raises(ValueError, match=complaint):
        gateway(BASE | keys)


def test_a_program_that_hangs_is_killed_with_its_children(tmp_path):
    with pytest.raises(PowerError, match="did not finish within 1 s"):
        gateway(BASE | {"on": ["sh", "-c", f"sleep 60 & echo $! >{tmp_path}/pid; wait"], "timeout": 1}).power_on()
    child = Path("/proc", (tmp_path / "pid").read_text().strip(), "cwd")
    wait_until(lambda: not child.exists())


def test_a_programs_last_line_does_not_hide_the_cause():
    with pytest.raises(PowerError, match="outlet 3 is locked; logging out"):
        gateway(BASE | {"on": ["sh", "-c", "echo 'outlet 3 is locked\n\nlogging out' >&2; exit 1"]}).power_on()


def test_a_missing_program_is_named():
    with pytest.raises(PowerError, match="cannot run no-such-pdu"):
        gateway(BASE | {"on": ["no-such-pdu"]}).power_on()


def test_only_a_shutdown_may_end_with_ssh_losing_its_host():
    dropped = ["sh", "-c", "echo 'Connection to kvm1 closed by remote host.' >&2; exit 255"]
    switch = gateway(BASE | {"on": dropped, "shutdown": dropped})
    switch.shut_down()
    with pytest.raises(PowerError, match="closed by remote host"):
        switch.power_on()
