"""Audit other libraries' kernels through the command, and print the table for the docs.

    python -m benchmarks.audit [LIBRARY ...] [--reports FOLDER]

Each library must be installed, as defects-libraries.md and defects-model-kernels.md in
docs/evidence say.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Audit(NamedTuple):
    source: str
    package: str
    flags: str


AUDITS = {
    "liger": Audit(
        "liger.py:KERNELS",
        "liger-kernel",
        "--interpret --level quick --dtype float32 --dtype bfloat16",
    ),
    "onnxruntime": Audit("ort.py:KERNELS", "onnxruntime", "--level standard"),
    "jax": Audit("jax_nn.py:KERNELS", "jax", "--level quick"),
    "flex": Audit("flex.py:KERNELS", "torch", "--level quick"),
    "flex-compiled": Audit("flex.py:COMPILED", "torch", "--level quick --dtype float32"),
    "torch-products": Audit("torch_products.py:KERNELS", "torch", "--level standard"),
    "torch-int8-bfloat16": Audit(
        "torch_products.py:int8pack_mm_bfloat16", "torch", "--level quick"
    ),
    "onnxruntime-contrib": Audit("ort_contrib.py:KERNELS", "onnxruntime", "--level standard"),
    "torchao": Audit("ao.py:KERNELS", "torchao", "--level standard"),
    "fla": Audit(
        "flash_linear.py:KERNELS",
        "fla-core",
        "--interpret --level quick --dtype float32 --dtype bfloat16",
    ),
}
COMMAND = [sys.executable, "-c", "from opspec_conformance._cli import app; app()", "conform"]
TIMEOUT = "300"  # The interpreter and the C++ compiler are slow on a busy machine.


def report_on(audit: Audit, jobs: str, path: Path) -> dict[str, Any]:
    """The command's JSON report. Its text goes beside that."""
    source = str(Path(__file__).with_name(audit.source))
    flags = [*audit.flags.split(), "--jobs", jobs, "--timeout", TIMEOUT, "--json", str(path)]
    path.unlink(missing_ok=True)
    with path.with_suffix(".txt").open("w") as text:
        subprocess.run([*COMMAND, source, *flags], stdout=text, stderr=text, check=False)
    if not path.exists() or (report := json.loads(path.read_text()))["errors"]:
        sys.exit(path.with_suffix(".txt").read_text())
    return report


def declaration(report: dict[str, Any], kernel: str) -> str:
    """Without the keywords that the table says elsewhere."""
    lead = f"{kernel} was judged as @declare("
    line = next(note for note in report["notes"] if note.startswith(lead))[len(lead) : -1]
    line = re.sub(r'\b((op|framework)="\w+"|dtypes=\[.*?\])(, )?', "", line).removesuffix(", ")
    return f"`{line}`" if line else ""


def has_run(result: dict[str, Any]) -> bool:
    """After many crashes in a row, a kernel's other cases count as crashed too."""
    return all(finding["rule"] != "not run" for finding in result["findings"])


def rows(audit: Audit, report: dict[str, Any]) -> Iterator[list[str]]:
    version = f"{audit.package} {report['environment']['packages'][audit.package]}"
    for kernel in dict.fromkeys(result["kernel"] for result in report["results"]):
        own = (r for r in report["results"] if r["kernel"] == kernel)
        counts = Counter(r["status"] for r in own if has_run(r))
        failed = counts["failed"] + counts["crashed"] + counts["timeout"]
        judged = failed + counts["passed"]
        verdict = f"**fails {failed}** of {judged}" if failed else f"passes {judged}"
        firsts = (cause["smallest"] for cause in report["causes"])
        heading = next((f"`{r['case']}`" for r in firsts if r["kernel"] == kernel), "")
        yield [f"`{kernel}`", version, declaration(report, kernel), verdict, heading]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=", ".join(AUDITS))
    parser.add_argument("--jobs", default="1", help="workers")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="keep the reports here")
    options = parser.parse_args()
    if unknown := [name for name in options.libraries if name not in AUDITS]:
        parser.error(f"there is no audit of {unknown[0]}. Choose from {', '.join(AUDITS)}.")
    print("| Kernel | Version | Declaration | Verdict | Heading cause |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.reports or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.libraries or AUDITS:
            report = report_on(AUDITS[name], options.jobs, folder / f"{name}.json")
            for row in rows(AUDITS[name], report):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
