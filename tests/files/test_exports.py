"""Traces as monitoring tools write them."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from powerd.errors import BadInputError
from powerd.files import delimited
from powerd.files.demand import TotalsTrace
from powerd.files.traces import read_trace
from tests.files.grids import grid

START, STEPS = 1746518400, range(12)


def at(step, lag=0, form="%Y-%m-%d %H:%M:%S"):
    return datetime.fromtimestamp(START + 300 * step + lag, UTC).strftime(form)


def lines(header, row, series=(0,)):
    """`row` is given the step and the series."""
    return "\r\n".join([header, *(row(step, one) for step in STEPS for one in series)]) + "\r\n"


def netdata(guest):
    header = "time,guest_nice,guest,steal,softirq,irq,user,system,nice,iowait"
    return lines(header, lambda n, _: f"{at(11 - n)},0,{guest(11 - n)},0,0.5,0,3,1.5,0,0")


SADF_HEADER = "# hostname;interval;timestamp;CPU;%user;%nice;%system;%iowait;%steal;%idle"


def sadf(cpus=(-1,)):
    text = lines(
        SADF_HEADER, lambda n, cpu: f"hv7;300;{at(n)} UTC;{cpu};{40 + n}.00;0.00;10.00;2.00;0.00;{48 - n}.00", cpus
    )
    return f"hv7;-1;{at(-1)} UTC;LINUX-RESTART\t(20 CPU)\n{text}"


GRAFANA = lines('"Time"\t"busy cores"', lambda n, _: f"{at(n)}\t{50 + n}")
ZABBIX = lines(
    "itemid,clock,value,ns", lambda n, item: f"{23290 + item},{START + 300 * n + item},{25 + n / 2},{n}7", (0, 1)
)
POWERCLI = lines(
    '#TYPE VMware.VimAutomation.ViCore.Impl.V1.Stat.FloatSampleImpl\r\n"Value","Timestamp","MetricId","Unit","Entity"',
    lambda n, host: (
        f'"{(50 + n) * 1250}","{at(n, 0, "%m/%d/%Y %I:%M:%S %p")}","cpu.usagemhz.average","MHz","esx{host}"'
    ),
    (1, 2),
)
CLOUDWATCH = lines(
    "Id,m1,m2\nMessages,,\nFull label,i-1 CPUUtilization,i-2 CPUUtilization\nLabel,i-1,i-2",
    lambda n, _: f"{at(n, 0, '%Y/%m/%d %H:%M:%S')},{25 + n},25",
)
LOG_ANALYTICS = lines(
    "Computer,CounterName,CounterValue,TimeGenerated [UTC]",
    lambda n, x: f'vm{x},% Processor Time,{25 + n / 2},"{at(n, 0, "%m/%d/%Y, %I:%M:%S.000 %p")}"',
    (0, 1),
)
PERFMON = lines(
    ",".join(["(PDH-CSV 4.0) (UTC)(0)", *(rf"\\hv\Processor({cpu})\% Processor Time" for cpu in (0, 1, "_Total"))]),
    lambda n, _: f"{at(n)},{25 + n},25,{25 + n / 2}",
)
VCENTER = lines("Time,Usage for esx1,Usage in MHz for esx1", lambda n, _: f"{at(n)},{50 + n},{1000 * n}")
US = {"dates": "month-first"}


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (netdata(lambda n: 45 + n), {"cpu": "*", "cpu_unit": "1"}),
        (netdata(lambda n: 50.0 + n), {"cpu": "guest", "cpu_unit": "1"}),
        (netdata(lambda n: 47 + n), {"cpu": ("guest", "user", "gue*"), "cpu_unit": "1"}),
        (sadf(), {"cpu": ("%user", "%system"), "cpu_unit": "1"}),
        (sadf(), {"cpu": ("%u*", "%sy*", "%user"), "cpu_unit": "1"}),
        *((f"\ufeff{GRAFANA}".encode(form), {}) for form in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")),
        (ZABBIX, {"vm": "itemid", "cpu": "value"}),
        (CLOUDWATCH, {"cpu": "*", "cpu_unit": "1"}),
        (LOG_ANALYTICS, {"vm": "Computer", "cpu_unit": "1", **US}),
        (PERFMON, {"cpu": "*", "cpu_unit": "1"}),
        (lines(f"Start time,{at(0)}\nResource,vm1\nMetric,Load\n,Load (Avg)", lambda n, _: f"{at(n)},{50 + n}"), {}),
        (lines("time,cpu", lambda n, _: f"{at(n, 7200, '%a %b %d %Y %T')} GMT+0200 (Summer Time),{50 + n}"), {}),
        (lines("time,cpu", lambda n, _: f'"{at(n, 0, "%b %d, %Y @ %T.000")}",{50 + n}'), {}),
        (POWERCLI, {"vm": "Entity", "cpu_unit": "0.0004", **US}),
        (lines("epoch,value", lambda n, _: f"{START + 300 * n}.412,{50 + n:f}"), {}),
        (lines("time,vm,cpu", lambda n, _: f"{at(n)},{20 + n % 3},{50 + n}"), {}),
        (lines("date,time,vm,cpu", lambda n, _: f"{at(n, 0, '%F,%T')},{20 + n // 2 % 3},{50 + n}"), {}),
        (lines("time,vm,cpu", lambda n, _: f"{at(n)},{20 + n // 3},{50 + n}") + f"{at(11)},23,61", {}),
        (lines("time,guest,cpu", lambda n, _: f"{at(n)},{n + 0.5 if n else 'nan'},{50 + n}"), {}),
        *(
            (lines(f"time,{title},cpu", lambda n, x, lag=lag: f"{at(n, lag * x)},10{x},{25 + n / 2}", (0, 1)), {})
            for title in ("vm", "guest", "domain")
            for lag in (0, 2)
        ),
        (lines("time,vm,cpu", lambda n, x: f"{at(n, 150 * x)},{x}a,{25 + n / 2}", (0, 1)), {}),
        (lines("time,bay,cpu", lambda n, _: f"{at(n)},{n % 3},{50 + n}"), {}),
        (lines("time,vcpu,user", lambda n, _: f"{at(n)},{n + 0.5},49.5"), {"cpu": "*"}),
        (lines("Zeit,101,Avg.", lambda n, _: f"{at(n, 0, '%d-%b-%Y %H:%M')},{50 + n},7"), {"vm_columns": "*"}),
        (lines("time,domain,cpu", lambda n, _: f"{at(n)},,{50 + n}"), {}),
        (lines("time,cpu,minute,state", lambda n, _: f"{at(n)},{50 + n},{n % 3},{'ok' if n % 7 % 3 else 'slow'}"), {}),
        (lines("time,cpu,mem", lambda n, _: f"{at(n)},{50 + n},low"), {"memory": ""}),
        (lines("Time,a,b,Note,Total,Average", lambda n, _: f"{at(n)},{n},50,ok,{50 + n},{25 + n / 2}"), {"cpu": "*"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_export_gives_the_right_cores(read, text, told):
    totals = read(text, **told).totals()
    assert (totals.times.round().tolist(), totals.step) == ([START + 300 * n for n in STEPS], 300)
    assert totals.cpu == pytest.approx([50 + n for n in STEPS])


@pytest.mark.parametrize(
    ("text", "told", "message"),
    [
        (sadf(), {}, "'-1' in column 'CPU' is negative. That column was a guess: --cpu-column"),
        (sadf([0]), {}, "'CPU' hardly changes.*was a guess: --cpu-column"),
        (sadf(), {"cpu": "%*", "cpu_unit": "1"}, "would count '%idle' as demand"),
        (sadf([0, 1]), {"cpu": "%user", "cpu_unit": "1"}, "2 different series.*--vm-column 'CPU'"),
        (sadf([-1, 0]), {"cpu": "%user", "cpu_unit": "1", "vm": "CPU"}, "would count twice"),
        (lines("time,node,cpu", lambda n, x: f"{at(n, 150 * x)},{x},5", (0, 1)), {}, "--vm-column 'node'"),
        (lines("time,cpu", lambda n, _: f"{at(n)},{8_000_000 + 9000 * n}"), {}, "as a counter"),
        ("time,value\n" + "".join(f"{at(n)},{60 * n}\n" for n in range(288)), {}, "as a counter"),
        (lines("time,vm,cpu,usage", lambda n, x: f"{at(n)},{x},4,{n}.5", "ab"), {}, "CPUs of 'usage'.*--cpu-column"),
        ("time,cpu,load1\n" + "".join(f"{at(n)},{4 + n // 150},1.{n}\n" for n in range(288)), {}, "hardly changes"),
        (sadf() + "# hostname;interval;timestamp;proc/s\n", {}, "line 15: another table begins"),
        (CLOUDWATCH, {"cpu": "*"}, "is in %.*--cpu-unit"),
        (LOG_ANALYTICS, {"vm": "Computer", **US}, "is in %.*--cpu-unit"),
        (PERFMON, {"cpu": "*_Total*"}, "is in %.*--cpu-unit"),
        (VCENTER, {"cpu": "Usage for*"}, "is in %.*--cpu-unit"),
        (VCENTER, {"cpu": "*", "cpu_unit": "1"}, "would add 'Usage for esx1' to 'Usage in MHz for esx1'"),
        (lines("time,cpu,maxcpu", lambda n, _: f"{at(n)},0.{n}5,64"), {}, "is in shares of maxcpu.*--cpu-unit"),
        (lines("Time,a,Memory a", lambda n, _: f"{at(n)},1,4096"), {"cpu": "*"}, "would count 'Memory a'"),
        (lines("Time 1,a,Time 2,b", lambda n, _: f"{at(n)},1,{START},1"), {"cpu": "*"}, "would count 'Time 2'"),
        (ZABBIX, {"cpu": "value"}, "2 different series.*--vm-column 'itemid'"),
        (POWERCLI, {"cpu_unit": "1", **US}, "2 different series.*--vm-column 'Entity'"),
        (POWERCLI, {"vm": "Entity", **US}, "'Value' is in mhz.*--cpu-unit"),
        (lines("epoch,value", lambda n, _: f"{START + 300 * n},{8_000_000 + 9000 * n}"), {}, "as a counter"),
        (lines("time,cpu,mem", lambda n, _: f"{at(n)},1,low"), {}, "'low'.*was a guess: --memory-column"),
        (lines("time,cpu,vcpus", lambda n, _: f"{at(n)},1,many"), {}, "'many'.*was a guess: --vcpus-column"),
        (lines("date,cpu", lambda n, _: "today,1"), {}, "'today'.*was a guess: --time-column"),
        (lines("when,time,cpu", lambda n, _: f"{at(n)},{n + 0.5},1"), {}, "another holds dates.*--time-column"),
        (lines("time,cpu", lambda n, lag: f"{at(n, lag)},5", (0, 2, 5)), {}, "3 at a time, every 5 min"),
        (lines("time,cpu,mem_used_mb", lambda n, x: f"{at(n, x)},5,{900 + x}", (0, 2)), {}, "2 at a time"),
        (lines("time,domain,box,cpu", lambda n, x: f"{at(n, x)},a.org,b{x},5", (0, 2)), {}, "--vm-column 'box'"),
        (lines("time,site,a,b", lambda n, x: f"{at(n, x)},s{x},5,5", (0, 2)), {"vm_columns": "*"}, "'site' tells"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_export_that_would_give_wrong_figures_is_refused_with_the_option_that_helps(read, text, told, message):
    with pytest.raises(BadInputError, match=message):
        read(text, **told)


@pytest.mark.parametrize("lags", [(0, 0), (0, 3), (0, 2, 4, 7, 9), (0, 150), (0, 100, 200)])
@pytest.mark.parametrize("label", ["kvm{}", "10.0.0.{}:9100", "7{}", "{}a", "192.168.100.10{}"])
@pytest.mark.parametrize("order", [list, sorted])
def test_several_series_are_refused_until_their_column_is_named_and_then_added_up(read, lags, label, order):
    rows = [f"{label.format(x)},{at(n, lag + n % 2)},10" for n in STEPS for x, lag in enumerate(lags)]
    text = "\n".join(["Maschine,time,cpu", *order(rows)])
    with pytest.raises(BadInputError, match=f"{len(lags)} different series.*--vm-column 'Maschine'"):
        read(text)
    assert read(text, vm="Maschine").totals().cpu.tolist() == [10 * len(lags)] * len(STEPS)


@pytest.mark.parametrize("label", ["kvm{}", "{}"])
@pytest.mark.parametrize("lag", [2, 100])
def test_series_that_miss_many_polls_are_found_too(read, label, lag):
    polled = np.argwhere(np.random.default_rng(0).random((100, 3)) < 0.6)
    with pytest.raises(BadInputError, match=r"3 different series.*--vm-column 'box'"):
        read("\n".join(["time,cpu,box", *(f"{START + 300 * n + lag * x},10,{label.format(x)}" for n, x in polled)]))


@pytest.mark.parametrize(
    "rows",
    [
        [(300 * n + 100 * x, f"1.{x + 1}", 10 * x + n % 2) for n in STEPS for x in range(3)],
        [(60 * n, "a", 5) for n in range(1500)] + [(3600 * n + 7, "b", 9) for n in range(25)],
        [(300 * n, "a", 5) for n in range(1500)] + [(300 * n + 7, "b", 9) for n in range(1450, 1500)],
        [(600 * n, 1, 5) for n in range(300)] + [(600 * n + 300, 2, 9) for n in range(40, 60)],
    ],
    ids=["dotted", "seldom", "late", "for a while"],
)
def test_a_series_is_found_although_it_is_hard_to_see(read, rows):
    with pytest.raises(BadInputError, match="--vm-column 'bay'"):
        read("\n".join(["time,bay,cpu", *(f"{at(0, time)},{bay},{cpu}" for time, bay, cpu in rows)]))


@pytest.mark.parametrize(
    "text",
    [
        lines("time,batch,cpu", lambda n, _: f"{at(n)},{n % 2},5"),
        lines("time,state,cpu", lambda n, _: f"{at(n)},{'ok' if n % 2 else 'backup'},5"),
        lines("time,cpu", lambda n, x: f"{at(12 * n + x)},5", range(4)),
    ],
    ids=["cycle", "cycle of words", "bunches"],
)
def test_what_may_be_one_series_is_read_as_that_on_the_users_word(read, text):
    with pytest.raises(BadInputError, match="if they are one series, give --vm-column ''"):
        read(text)
    assert set(read(text, vm="").cpu) == {5}


def polled(lags, levels, kept=1.0):
    """Of each series in turn, with 5% of noise."""
    random = np.random.default_rng(0)
    return [
        (START + 300 * n + lag, level * random.normal(1, 0.05))
        for lag, level in zip(lags, levels, strict=True)
        for n in np.flatnonzero(random.random(100) < kept)
    ]


def unlabelled(rows):
    return "\n".join(["time,cpu", *(f"{time},{cpu:.4f}" for time, cpu in rows)])


@pytest.mark.parametrize(
    ("rows", "sign"),
    [
        (sorted(polled((0, 150), (10, 30))), "levels that return every 5 min"),
        (sorted(polled((0, 100, 200), (10, 30, 18), kept=0.6)), "levels that return every 5 min"),
        (sorted(polled(range(0, 300, 60), (10, 20, 30, 40, 50))), "levels that return every 5 min"),
        (sorted(polled((0, 150), (10, 30))[:130]), "levels that return every 5 min"),
        (sorted(polled((0, 37, 190), (20, 20, 20))), "a pattern that repeats every 5 min"),
        (sorted(polled((0, 2, 4, 6), (20,) * 4, kept=0.6)), "4 at a time, every 5 min"),
        (polled((0, 150), (20, 20)), "the same period 2 times"),
        (polled((0, 100, 200), (20, 20, 20), kept=0.6)[::-1], "the same period 3 times"),
    ],
    ids=["two", "missed polls", "five", "one leaves", "own seconds", "sparse bunches", "blocks", "newest first"],
)
def test_series_that_no_column_tells_apart_are_refused(read, rows, sign):
    with pytest.raises(BadInputError, match=f"{sign}.*if they are one series, give --vm-column ''"):
        read(unlabelled(rows))
    assert len(read(unlabelled(rows), vm="").cpu) == len(rows)


ROWS = np.arange(600)


@pytest.mark.parametrize("step", [1.5, 15, 60])
@pytest.mark.parametrize(
    "cpu",
    [
        np.random.default_rng(0).lognormal(0, 1.5, 600),
        np.random.default_rng(0).poisson(0.5, 600),
        5 + 20 * (ROWS % 5 == 0),
        20 + 15 * np.sin(ROWS * np.pi / 6),
        50 + ROWS % 2,
    ],
    ids=["noise", "few values", "cron", "cycle", "ripple"],
)
def test_one_series_is_read_however_noisy_or_fine_and_in_any_order(read, cpu, step):
    rows = list(zip(START + (step * ROWS).astype(int), cpu, strict=True))
    for saved in (rows, rows[::-1], rows[200:] + rows[:400], sorted(rows, key=lambda row: row[1])):
        assert read(unlabelled(saved)).cpu == pytest.approx(cpu, abs=1e-4)


@pytest.mark.parametrize("lags", [(0, 7), (0, 150), (0, 100, 200)])
@pytest.mark.parametrize("option", ["cpu", "vm_columns"])
def test_columns_with_stamps_of_their_own_are_added_up_within_a_step(read, lags, option):
    def row(n, x):
        return f"{at(n, lags[x])},{',' * x}{(50 + n) / len(lags):.6f}"

    totals = read(lines("Time,a,b,c", row, range(len(lags))), **{option: "*"}).totals()
    assert totals.times.tolist() == [START + 300 * n for n in STEPS]
    assert totals.cpu == pytest.approx([50 + n for n in STEPS])


@pytest.mark.parametrize("periods", [(60, 300), (30, 60, 120), (10, 60), (60, 60, 300)])
@pytest.mark.parametrize("layout", ["rows", "vm_columns", "cpu"])
def test_a_vm_that_is_polled_less_often_counts_all_the_time(read, periods, layout):
    stamps = range(1_800_000_000, 1_800_000_000 + 4 * 3600, min(periods))
    cells = {t: [str(2**vm) * (t % period == 0) for vm, period in enumerate(periods)] for t in stamps}
    if layout == "rows":
        rows = (f"{t},vm{vm},{cell}\n" for t in stamps for vm, cell in enumerate(cells[t]) if cell)
        totals = read("timestamp,vm,cpu\n" + "".join(rows)).totals()
    else:
        rows = (f"{t},{','.join(cells[t])}\n" for t in stamps)
        trace = read(f"Time,{','.join('abc'[: len(periods)])}\n" + "".join(rows), **{layout: "*"})
        totals = trace if layout == "cpu" else trace.totals()
    assert totals.step == max(periods)
    assert totals.cpu.tolist() == [2 ** len(periods) - 1] * (4 * 3600 // max(periods))


def test_a_burst_between_the_slowest_vms_readings_counts(read):
    fast = (f"{1_800_000_000 + 60 * n},web,{10 * (n % 5 == 1)}\n" for n in range(60))
    slow = (f"{1_800_000_000 + 300 * n},db,1\n" for n in range(12))
    assert read("".join(["timestamp,vm,cpu\n", *fast, *slow])).totals().cpu.tolist() == [3] * 12


def test_a_vm_with_a_row_every_quarter_of_an_hour_runs_only_then(read):
    rows = (f"{1_800_000_000 + 300 * n},{vm},1\n" for n in range(48) for vm in ("web", "cron")[: 1 + (n % 3 == 0)])
    assert read("timestamp,vm,cpu\n" + "".join(rows)).totals().cpu.tolist() == [2, 1, 1] * 16


def test_vms_that_run_now_and_then_keep_their_own_steps(read):
    text = lines("Time,web,a,b,c,d,e", lambda n, _: f"{at(n)},{'1' if n else ''}{',2' * 5 * (n % 2 == 0)}")
    assert read(text, vm_columns="*").totals().cpu.tolist() == [10, 1, *[11, 1] * 5]


@pytest.mark.parametrize("seed", range(10))
def test_remarks_and_other_figures_are_not_taken_for_series(read, seed):
    random = np.random.default_rng(seed)
    times = START + 300 * np.flatnonzero(random.random(600) < 0.9) + seed % 2 * random.integers(0, 20)
    states = random.choice(["ok", "warn", "bad"], len(times), p=[1 - seed / 12, seed / 24, seed / 24])
    rows = (
        f"{time},5,{state},{time // 3600 % 24},{random.integers(3)}" for time, state in zip(times, states, strict=True)
    )
    assert isinstance(read("\n".join(["time,cpu,state,hour,users", *rows])), TotalsTrace)


@pytest.mark.parametrize(
    "steps", [[5] * 900, [5] * 900 + [1] * 900, np.random.default_rng(1).geometric(0.4, 1400)], ids=len
)
def test_one_series_may_have_uneven_stamps_beside_any_other_columns(read, steps):
    random = np.random.default_rng(0)
    rows = (
        f"{at(0, time)},5,{random.integers(200, 300)},job{random.integers(80)},{at(0, time, '%M,%H:%M')}"
        for time in (60 * np.cumsum(steps)).tolist()
    )
    assert read("\n".join(["time,cpu,procs,busiest,mm,local", *rows])).cpu.tolist() == [5] * len(steps)


def sheet(columns, digits):
    times = pd.to_datetime(START + 300 * np.arange(len(columns["web"])), unit="s")
    return pd.DataFrame(columns, times.rename("Time")).round(digits).to_csv()


@pytest.mark.parametrize("option", ["cpu", "vm_columns"])
@pytest.mark.parametrize("digits", [1, 6])
def test_a_column_that_is_the_sum_of_the_others_is_not_counted_twice_whatever_its_title(read, option, digits):
    web, db, mail = np.random.default_rng(0).gamma(4, [[3], [2], [1]], (3, 50))
    text = sheet({"web": web, "prod": web + db + mail, "db": db, "mail": mail}, digits)
    with pytest.raises(BadInputError, match="column 'prod' is the sum of the others"):
        read(text, **{option: "*"})
    np.testing.assert_allclose(read(text, cpu="prod").cpu, web + db + mail, atol=0.05)
    assert "'prod'" in read(text, **{option: ("*", "prod")}).read_as["cpu"]


@pytest.mark.parametrize("digits", [0, 1, 12])
@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
@pytest.mark.parametrize("sizes", [(1, 2, 3), (0.01, 1, 1), (0, 1, 1)])
def test_columns_that_add_up_only_since_they_follow_one_curve_all_count(read, sizes, noise, digits):
    day = 20 + 10 * np.sin(np.arange(288) / 46)
    loads = np.outer(sizes, day) * np.random.default_rng(1).lognormal(0, noise, (3, 288))
    trace = read(sheet(dict(zip(("web", "db", "mail"), loads, strict=True)), digits), cpu="*")
    np.testing.assert_allclose(trace.cpu, loads.round(digits).sum(axis=0))


def test_twins_beside_a_short_lived_vm_are_no_sum(read):
    twin, job = 4 + np.arange(300) % 3, 2 * (np.arange(300) == 100)
    trace = read(sheet({"web": twin, "db": twin, "job": job}, 1), cpu="*")
    np.testing.assert_allclose(trace.cpu, 2 * twin + job)


@pytest.mark.parametrize(("name", "noise"), [("prod", 0.3), ("All hosts", 0), ("Totaal", 0)])
def test_a_vm_that_is_the_sum_of_the_others_is_not_counted_twice(read, name, noise):
    loads = np.outer([1, 2, 4], 10 + np.arange(12)) * np.random.default_rng(2).lognormal(0, noise, (3, 12))
    series = dict(zip(("web", "db", "mail", name), [*loads, loads.sum(axis=0)], strict=True))

    def text(vms):
        return lines("time,vm,cpu", lambda n, vm: f"{at(n)},{vm},{series[vm][n]:.2f}", vms)

    with pytest.raises(BadInputError, match=f"'{name}' in column 'vm' stands for all the others"):
        read(text(series))
    with pytest.raises(BadInputError, match=f"'{name}' is the sum of the others"):
        read(sheet(series, 2), cpu="*")
    assert len(read(text(("web", "db", name))).names) == 3


@pytest.mark.parametrize(
    ("header", "told"),
    [
        ("Time,Cores busy,CPU unused", {}),
        ("Time,Cores in use,CPU ready %", {}),
        ("Time,CPU usage,CPU steal %", {}),
        ("Time,kvm1,_span", {"cpu": "*"}),
        ("Time,kvm1,Capacity", {"cpu": "*"}),
    ],
)
def test_a_column_beside_the_demand_does_not_count(read, header, told):
    assert set(read(lines(header, lambda n, _: f"{at(n)},60.5,100"), **told).cpu) == {60.5}


@pytest.mark.parametrize(
    ("header", "told", "message"),
    [
        ("Time,CPU available,Note", {}, "no column is called 'cpu'"),
        ('Time,"{mode=""idle""}",Note', {}, "no column is called 'cpu'"),
        ("Time,Busy cores,CPU load1", {}, "no column is called 'cpu'"),
        ("Time,kvm1 CPU,kvm1 RAM", {"cpu": "*"}, "would count 'kvm1 RAM' as demand"),
        ("Time,kvm1 avg,kvm1 max", {"cpu": "*"}, "would count both 'kvm1 avg' and 'kvm1 max'"),
        ("Time,web (mean),web (p95)", {"vm_columns": "*"}, "would count both"),
    ],
)
def test_what_may_not_be_demand_is_not_guessed_or_added(read, header, told, message):
    with pytest.raises(BadInputError, match=message):
        read(lines(header, lambda n, _: f"{at(n)},60.5,{'fine' if 'Note' in header else 7}"), **told)


@pytest.mark.parametrize("title", ['1 - rate(cpu{mode=""idle""}[5m])', 'sum(rate(cpu{mode!=""idle""}[5m]))'])
def test_a_query_that_leaves_idle_time_out_is_demand(read, title):
    assert set(read(lines(f'Time,"{title}"', lambda n, _: f"{at(n)},0.5")).cpu) == {0.5}


@pytest.mark.parametrize(
    ("header", "form"),
    [("Datum;Uhrzeit;CPU", "%d.%m.%Y;%H:%M"), ("Date;Hour;CPU", "%Y-%m-%d;%-H"), ("date;cpu", "%a %b %e %T UTC %Y")],
)
def test_times_of_day_are_found_wherever_they_stand(read, header, form):
    trace = read(lines(header, lambda n, _: f"{at(12 * n, form=form)};{n % 3}"))
    assert trace.times.tolist() == [START + 3600 * n for n in STEPS]


@pytest.mark.parametrize("form", ["%m/%d/%Y %H:%M", "'%m/%d/%Y %H:%M", "%a %m/%d %H:%M %Y"])
def test_the_order_of_day_and_month_is_judged_in_every_form_of_stamp(read, form):
    def text(first):
        return lines("time,cpu", lambda n, _: f"{datetime.fromtimestamp(first + 300 * n, UTC):{form}},{n % 3}")

    march_4, march_14 = (datetime(2024, 3, day, tzinfo=UTC).timestamp() for day in (4, 14))
    with pytest.raises(BadInputError, match="--dates"):
        read(text(march_4))
    assert read(text(march_14)).times[0] == march_14


def test_dates_marked_as_text_may_begin_with_the_year(read):
    trace = read(lines("time,cpu", lambda n, _: f"'{at(72 * n, form='%Y-%m-%d %H:%M')},{n % 3}"))
    assert trace.times[0] == START


def test_kubernetes_units(read):
    trace = read(lines("timestamp,vm,cpu,memory", lambda n, _: f"{at(n)},web,1500m,2Gi"))
    assert (set(trace.cpu), set(trace.memory_mib)) == ({1.5}, {2048})


def test_a_pattern_for_vms_leaves_out_text_and_summaries_and_says_so(read):
    text = lines("Time,Day,web,Owner,total-db,Average,Total (cores),Max", lambda n, _: f"{at(n)},Tue,1,Ann,2,1.5,3,2")
    trace = read(text, vm_columns="*")
    assert (trace.names, trace.totals().cpu[0]) == (("total-db", "web"), 3)
    assert trace.read_as["nothing"] == "'Day', 'Owner', 'Average', 'Total (cores)', 'Max'"
    assert read(text, vm_columns=("w*", "Max")).names == ("Max", "web")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("", lambda n, vm: f"{300 * n},q7Lk/2mZ+{vm},8.104417,21.6,12.25", "ab"), "has no header"),
        (lines("", lambda n, _: f"{at(n)};host;cpu;1,5"), "has no header"),
        (lines("Export of May", lambda n, _: f"{at(n)},kvm1,1.5"), "has no header"),
        (lines("", lambda n, _: f"hv7\t300\t{at(n)} UTC\tall\t%user\t40.00"), "has no header"),
        (lines("", lambda n, _: f"{at(n)} {START} 1.5"), "has no header"),
        (json.dumps({"status": "success", "data": [[START + n, "1"] for n in range(20_000)]}), "is JSON"),
        (json.dumps({"labels": ["time", "cpu"], "data": [[START, 1]]}, indent=1).encode("utf-16"), "is JSON"),
        (lines("", lambda n, _: f"{START + 300 * n:.9e},{1.5:.3e}"), "has no header"),
        (lines("", lambda n, _: f"{at(n)},{n or 'NaN'}"), "has no header"),
        ('{ about: "RRDtool xport JSON output",\n  meta: {\n    "step": 300\n  }\n}', "is JSON"),
        ("Linux 6.1.0 (hv) \t05/20/25 \t_x86_64_\t(40 CPU)\n\n08:00:01  CPU  %user\n08:05:01  all  4.00", "sadf -d"),
        (json.dumps([[START, 1], [START + 300, 2]]), "is JSON"),
        (lines("", lambda n, _: json.dumps({"itemid": 7, "clock": START + n, "value": 1})), "is JSON"),
        ('<?xml version="1.0"?>\n<xport><meta><step>300</step></meta></xport>', "is XML"),
        (f"time,cpu,Gerät\n{at(0)},1,a".encode("cp1252"), "is not UTF-8 or UTF-16 text.*save it as CSV UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_table_with_a_header_is_refused_as_what_it_is(read, text, message):
    with pytest.raises(BadInputError, match=message):
        read(text)


def test_every_command_says_which_columns_and_units_it_used(configured, saved):
    rows = "".join(f"{START + 300 * n},{1000 + n},500,3\n" for n in range(40))
    trace = saved(f"Time,a,b,RAM (GB)\n{rows}"), "--cpu-column", "a", "--cpu-column", "b", "--cpu-unit", "millicores"
    fleet = saved("Host,CPUs,Memory\na,16,64 GB\n", "fleet.csv")
    imported, simulated = configured("import", *trace).stdout, configured("simulate", *trace, "--fleet", fleet).stderr
    for said in (" ".join(imported.split()), simulated, configured("backtest", *trace).stderr):
        assert "cpu from 'a', 'b', added up, in millicores" in said and "memory from 'RAM (GB)' in GiB" in said
    assert "cores from 'CPUs' in cores; memory_mib from 'Memory' in GiB" in simulated
    assert "mean 1.5" in imported


def test_a_workbooks_times_and_figures_are_read_as_they_are_typed(tmp_path):
    frame = pd.DataFrame({"Time": pd.date_range("2025-05-05 23:55", periods=3, freq="5min"), "cpu": [1.234, 2.345, 3]})
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["1,5"]}).to_excel(book, sheet_name="Notes")
        frame.assign(remark="1,5").to_excel(book, sheet_name="Demand", startrow=2)
    trace = read_trace(tmp_path / "book.xlsx")
    assert (trace.times[1], trace.step, trace.cpu.tolist()) == (START - 8 * 3600, 300, [1.234, 2.345, 3])


@pytest.mark.parametrize("size", [40, 101, 333])
def test_a_file_reads_the_same_in_any_number_of_blocks(read, monkeypatch, size):
    text = lines("time,vm,cpu,note", lambda n, vm: f'{at(n)},{vm},{n}.25,"a\nb"' + "\n" * (n % 3), ("007", "7"))
    whole = read(text + "Total,,9\nAverage,,1")
    for name, value in {"_BLOCK_CHARACTERS": size, "_BLOCK_CHARACTERS_A_COLUMN": 0, "_MANY_DISTINCT": 0}.items():
        monkeypatch.setattr(delimited, name, value)
    parts = read(text + "Total,,9\nAverage,,1")
    assert (parts.names, grid(parts).tolist()) == (whole.names, grid(whole).tolist())
    with pytest.raises(BadInputError, match="line 74: 'x' in column 'cpu'"):
        read(text + f"{at(12)},7,x")
