"""The timings of a run, as a table, JSON and a plot."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from opspec_conformance._bench.machine import Limits
from opspec_conformance._bench.timing import Timing
from opspec_conformance._report import files, tables
from opspec_conformance._report.environment import environment
from opspec_conformance._report.text import paragraph, printable
from opspec_conformance._runner.processes import cores

FORMAT = 1
_LEGEND = (
    "The ratio is the peer's time over the kernel's, with its quartiles; * marks a compiled peer, "
    "and ^ the contract's reference, where the framework has no operator that can be timed. "
    "Memory is the peak of the kernel and of the peer."
)


@dataclass(frozen=True)
class Summary:
    timings: Sequence[Timing]
    limits: Sequence[Limits]
    errors: Sequence[str]

    @property
    def ran(self) -> bool:
        return any(timing.status != "declined" for timing in self.timings)

    @property
    def ok(self) -> bool:
        return self.ran and not self.errors and all(t.status != "failed" for t in self.timings)

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            "ok": self.ok,
            "environment": environment() | {"cores": cores(), "variables": _variables()},
            "errors": self.errors,
            "limits": [asdict(limits) for limits in self.limits],
            "results": [_as_json(timing) for timing in self.timings],
        }
        return json.dumps(document, indent=1) + "\n"

    def to_svg(self) -> str:
        """A bar for each ratio, from 1 on a logarithmic axis, with its quartiles."""
        rated = [(timing, timing.ratio) for timing in self.timings if timing.ratio]
        lowest = math.floor(math.log2(min([0.5, *(ratio.low for _, ratio in rated)])))
        highest = math.ceil(math.log2(max([2, *(ratio.high for _, ratio in rated)])))

        def place(ratio: float) -> float:
            return round(480 * (math.log2(ratio) - lowest) / (highest - lowest), 1)

        return files.render(
            "bench.svg",
            rows=[(printable(f"{t.work}, {t.dtype}, {t.backend}/{t.kernel}"), r) for t, r in rated],
            ticks=[2.0**power for power in range(lowest, highest + 1)],
            place=place,
        )

    def parts(self) -> Iterator[RenderableType]:
        """What a terminal shows."""
        for limits in self.limits:
            heading = (
                f"{limits.backend} on {limits.device}, {limits.dtype}. Measured limits: "
                f"{limits.bytes_a_second / 1e9:.0f} GB/s, "
                f"{limits.operations_a_second / 1e9:.0f} GFLOP/s."
            )
            yield Text(paragraph(heading), "bold")
            yield self._table(limits)
        for t in self.timings:
            if t.note:
                what = {"timed": "Note on", "declined": "Not timed:", "failed": "FAILED"}[t.status]
                yield Text(paragraph(f"{what} {t.work}, {t.backend}, {t.dtype}: {t.note}"))
        yield from (Text(paragraph(f"Error: {error}")) for error in self.errors)
        nothing = Text("Nothing was timed.", "bold red")
        yield Text(paragraph(_LEGEND), "dim") if self.limits else nothing

    def _table(self, limits: Limits) -> RenderableType:
        table = tables.new_table("work", "kernel")
        for column in ("ms", "peer", "ratio", "spread", "MiB", "limit"):
            table.add_column(column, justify="right", no_wrap=True)
        for t in self.timings:
            if t.milliseconds is None or (t.backend, t.dtype) != (limits.backend, limits.dtype):
                continue
            peer = min(t.peers, key=t.peers.__getitem__, default=None)
            marks = "^" * peer.is_reference + "*" * peer.is_compiled if peer else ""
            peaks = t.peak_bytes, t.peer_peak_bytes
            cells = (
                t.work,
                str(t.kernel),
                _figure(t.milliseconds),
                _figure(t.peers[peer]) + marks if peer else "-",
                f"{t.ratio.median:.2f}" if t.ratio else "-",
                f"{t.ratio.low:.1f}-{t.ratio.high:.1f}" if t.ratio else "-",
                "/".join("-" if peak is None else f"{peak / 2**20:.0f}" for peak in peaks),
                f"{t.utilization:.0%}",
            )
            table.add_row(*map(tables.plain, cells))
        return table


def _as_json(timing: Timing) -> dict[str, Any]:
    fields = asdict(timing) | {"ratio": timing.ratio and timing.ratio._asdict()}
    fields["peers"] = {str(peer): milliseconds for peer, milliseconds in timing.peers.items()}
    fields["share"] = fields.pop("utilization")  # Its name in stored reports.
    return fields


def _variables() -> dict[str, str]:
    """The environment variables that affect timings."""
    prefixes = ("THP_", "OMP_", "MKL_", "OPENBLAS_", "NUMBA_NUM_", "OPSPEC_CPU_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _figure(milliseconds: float) -> str:
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"
