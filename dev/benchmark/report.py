"""The benchmark's output, which is Markdown."""

from collections.abc import Sequence

from .watch import MIB

MOST_STOLEN_SHARE = 0.02  # it comes in bursts, and a thread that loses its core holds up all that wait for it


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n## {title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def ratio(name: str, value: float, least: float | None = None, most: float | None = None) -> None:
    verdict = ""
    if least is not None:
        verdict = f" (target: at least {least:.2f}, {'met' if value >= least else 'MISSED'})"
    if most is not None:
        verdict = f" (target: at most {most:.2f}, {'met' if value <= most else 'MISSED'})"
    print(f"- {name}: {value:.3f}{verdict}", flush=True)


def stolen_time(share: float) -> None:
    warning = ". The times above are UNSOUND: measure again when the host is quiet" if share > MOST_STOLEN_SHARE else ""
    if share > 0:
        print(f"- the cores' time that the hypervisor gave to other guests: {share:.1%}{warning}", flush=True)


def mib(size: float) -> str:
    return f"{size / MIB:,.0f}"
