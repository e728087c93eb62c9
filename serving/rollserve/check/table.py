"""Prints the result of `rollserve check` as a table."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollserve.check.fit_findings import findings_of
from rollserve.check.preflight import Finding, Verdict
from rollserve.fit.result import Fit

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def print_verdict(verdict: Verdict) -> None:
    _print(verdict.findings, "It will serve." if verdict.ok else "It will not serve.")


def print_fit(fit: Fit) -> None:
    _print(findings_of(fit), fit.summary, *(f"- {remedy}" for remedy in fit.remedies), fit.note)


def _print(findings: Iterable[Finding], conclusion: str, *remarks: str) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        status = Text(finding.status, _COLOURS[finding.status])
        table.add_row(status, finding.topic, Text(finding.message))
    console = Console()
    console.print(table)
    console.print(Text(f"\n{conclusion}", "bold"), soft_wrap=True)
    for remark in remarks:
        console.print(Text(remark), soft_wrap=True)
