import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event

import pytest

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import LoginError, TransientError
from powerd.power.gateway import ATTEMPTS, Gateway, connect
from tests.power.rigs import host_with


class Bmc:
    def __init__(self, *failures):
        self.failures, self.calls, self.power, self.commands = list(failures), [], Power.OFF, 0

    def status(self):
        began = time.monotonic()
        time.sleep(0.005)
        self.calls.append((began, time.monotonic()))
        if self.failures:
            raise self.failures.pop(0)
        return self.power

    def power_on(self):
        self.power, self.commands = Power.ON, self.commands + 1
        raise TransientError("the reply was lost")


def behind_gateway(bmc, address="bmc.invalid", boot_time=6):
    return Gateway(bmc, host_with({"driver": "ipmi", "address": address}, boot_time=boot_time), read_only=False)


def test_calls_to_one_bmc_take_turns_with_a_pause_even_through_separate_gateways():
    bmc = Bmc()
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda _: behind_gateway(bmc).status(), range(5)))
    assert all(began - ended >= 0.019 for (_, ended), (began, _) in pairwise(bmc.calls))


def test_a_hung_bmc_delays_no_other():
    hung, entered, release = Bmc(), Event(), Event()
    hung.status = lambda: (entered.set(), release.wait(10))
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(behind_gateway(hung, "hung.invalid").status)
        entered.wait()
        assert behind_gateway(Bmc()).status() is Power.OFF
        assert not call.done()
        release.set()


def test_no_answer_is_retried_a_few_times():
    assert behind_gateway(Bmc(*[TransientError("silent")] * (ATTEMPTS - 1))).status() is Power.OFF
    with pytest.raises(PowerError, match="silent"):
        behind_gateway(Bmc(*[TransientError("silent")] * ATTEMPTS)).status()


def test_a_command_whose_reply_was_lost_is_not_sent_again():
    bmc = Bmc()
    behind_gateway(bmc).power_on()
    assert bmc.commands == 1


def test_after_a_bad_login_polling_holds_off_but_a_wake_still_tries():
    bmc = Bmc(LoginError("refused"))
    switch = behind_gateway(bmc, boot_time=30)
    for _ in range(3):
        with pytest.raises(LoginError):
            switch.status()
    assert len(bmc.calls) == 1
    switch.power_on()
    assert switch.status() is Power.ON


def test_a_host_without_a_power_section_cannot_be_switched():
    with pytest.raises(PowerError, match="no `power` section"):
        connect(host_with(None), read_only=False)
