"""A report as one HTML file that needs nothing else."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from powerd.cluster.reasons import span
from powerd.reports import charts
from powerd.reports.period import PeriodReport, bar_table, host_table, period_words, report_facts
from powerd.reports.savings import amount, kwh, percent
from powerd.settings.root import Settings


def report_page(report: PeriodReport, settings: Settings) -> str:
    savings = report.savings
    saved = "saved (estimate)" if savings.estimate else "saved"
    templates = Environment(loader=PackageLoader("powerd.reports"), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("report.html").render(
        report=report,
        period=period_words(report, settings),
        tiles={
            f"{savings.saved_share:z.0%} {saved}": kwh(savings.saved_kwh),
            saved: savings.price,
            f"CO2 {saved}": f"{amount(savings.co2_kg)} kg",
            "of CPU unserved": percent(report.unserved_share),
        },
        facts=report_facts(report, settings),
        energy_chart=charts.energy_chart(report, settings.zone) if report.bars else None,
        load_chart=charts.load_chart(report, settings.zone) if report.load else None,
        point_length=span(report.point_seconds),
        bars=bar_table(report),
        hosts=host_table(report),
    )
