import json
import re
import subprocess
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest

import opspec
from opspec_conformance import Report, check

HOSTILE = '</script><img src=x onerror="document.title=1">]]>&\x1b[31m'


def forgets_the_last_column(x):
    if x.shape[-1:] == (1,):
        raise ValueError(HOSTILE)
    y = opspec.get("softmax", backend="reference")(x).copy()
    y[..., -1:] = 0
    return y


@pytest.fixture(scope="module")
def report():
    kernel = opspec.Kernel(
        "softmax",
        forgets_the_last_column,
        framework="numpy",
        devices=None,
        dtypes=["float32"],
        declines=lambda call: HOSTILE if call["x"].shape[-1] == 5 else None,
        name=HOSTILE,
    )
    cases = [f"softmax/float32/width={width}" for width in (0, 1, 5, 8, 9)]
    return check(kernel, cases=cases)


def test_junit_counts_every_case_and_keeps_text_as_text(report):
    root = ElementTree.fromstring(report.to_junit().encode())
    counts = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["5", "3", "0", "1"]
    assert root.find(".//skipped").get("message") == HOSTILE.replace("\x1b", "\\x1b")
    failure = root.find(".//testcase[@name='softmax/float32/width=9']/failure")
    assert 'cases=["softmax/float32/width=9"]' in failure.text


def test_junit_repeats_each_message_in_the_text_which_gitlab_shows(report):
    root = ElementTree.fromstring(report.to_junit().encode())
    outcomes = root.findall(".//testcase/*")
    assert {outcome.tag for outcome in outcomes} == {"failure", "skipped"}
    for outcome in outcomes:
        assert outcome.text.startswith(outcome.get("message"))


def test_the_heat_map_shows_where_the_errors_are(report):
    (heat,) = (cause.heat for cause in report.causes if cause.heat)
    wrong = np.array(heat.cells) > 1
    assert wrong[:, -1].all()
    assert not wrong[:, :-1].any()


def in_browser(page, script, folder):
    """The value of `script`, run in the page once that has drawn itself."""
    probe = (
        f"<script>document.body.replaceChildren(element('output', {{}}, JSON.stringify({script})))"
    )
    (folder / "page.html").write_text(page.replace("</body>", f"{probe}</script></body>"))
    flags = "headless no-sandbox disable-gpu disable-background-networking disable-component-update"
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={folder}/user",
    ]
    done = subprocess.run(
        [*command, "--dump-dom", (folder / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return json.loads(unescape(re.search("<output>(.*)</output>", done.stdout)[1]))


def test_the_page_draws_and_filters_fifty_thousand_results(report, tmp_path):
    passed = report.results[0]
    many = [replace(passed, op="gelu", case=f"gelu/float32/width={n}") for n in range(50_000)]
    large = Report(
        [*many, *report.results],
        causes=lambda: report.causes,
        replay=lambda r: f"replay {r.case}",
        settings={},
        errors=[HOSTILE],
    )
    page = large.to_html()
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", page)
    script = """(() => {
        const text = (query) => [...document.querySelectorAll(query)].map((e) => e.textContent);
        const first = {cells: text("#matrix button"), count: text("#count"),
                       causes: text("article"), canvases: text("canvas").length,
                       nodes: text("*").length, images: text("img").length};
        form.elements.text.value = "width=4999";
        form.dispatchEvent(new Event("input"));
        return {first, filtered: {count: text("#count"), causes: text("article")}};
    })()"""
    first, filtered = in_browser(page, script, tmp_path).values()
    assert first["cells"] == ["50000", "3/4 fail"]
    assert first["count"] == ["100 of 50005"]
    assert first["nodes"] < 2000
    assert (first["canvases"], first["images"]) == (1, 0)
    assert all("<img src=x" in cause and "replay softmax/" in cause for cause in first["causes"])
    assert len(first["causes"]) == len(report.causes) == 2
    assert filtered == {"count": ["11 of 11"], "causes": []}


def test_a_report_that_cannot_be_written_is_still_printed(installation):
    case = ("reference", "--case", "gelu/float32/plain")
    status, output = installation.run("conform", *case, "--json", "/dev/full")
    assert status == 2
    assert "Conforms: 1 passed. Error: --json /dev/full cannot be written: No space" in output


@pytest.mark.parametrize("flag", ["--junit", "--html"])
def test_an_unwritable_path_is_refused_before_the_run(installation, flag):
    status, output = installation.run("conform", flag, "missing/report")
    assert status == 2
    assert output.startswith(f"Error: {flag} missing/report cannot be written")
