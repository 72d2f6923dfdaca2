"""An `--expect` file, as people save one."""

from dataclasses import replace

import pytest

from opspec_conformance import Result
from opspec_conformance._results import Finding
from opspec_conformance._runner.expectations import Expectations, as_expect_file


def result(width, status, backend="mine", kernel="fast"):
    findings = (Finding("element", "wrong"),) if status in ("failed", "crashed") else ()
    case = f"softmax/float32/width={width}"
    names = {"backend": backend, "kernel": kernel, "op": "softmax", "dtype": "float32"}
    return Result(**names, case=case, device="cpu", status=status, findings=findings)


RESULTS = [result(5, "crashed"), result(6, "declined"), result(7, "passed")]
CLEAN = "failed mine/fast softmax/float32/width=5\ndeclined mine/fast softmax/float32/width=6\n"


@pytest.fixture
def statuses(tmp_path):
    def apply(content, results=RESULTS):
        (tmp_path / "known").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return [each.status for each in Expectations(tmp_path / "known").applied(results)]

    return apply


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "# the vendor's list\n\n  \n"
        + CLEAN.replace("\n", " \t# it's known\n\n").replace(" ", "\t"),
        "softmax/float32/width=5\nmine softmax/float32/width=6\n",
        "failed softmax/*\ndeclined */fast *",
        CLEAN + "other softmax/float32/width=7\nsoftmax/float16/plain\n",
    ],
)
def test_forms_that_mean_the_same(statuses, content):
    assert statuses(content) == ["expected", "declined", "passed"]


def test_a_line_from_before_not_implemented_was_a_decline_still_holds(statuses):
    declined = replace(result(6, "declined"), note="NotImplementedError: too wide")
    assert statuses("failed softmax/float32/width=6", [declined]) == ["declined"]


def test_a_known_write_to_an_input_does_not_excuse_wrong_values(statuses):
    writes = replace(result(5, "failed"), findings=(Finding("input changed", "it wrote to x"),))
    both = replace(writes, findings=(*writes.findings, Finding("element", "wrong")))
    known = as_expect_file([writes])
    assert known.endswith("width=5 only=input-changed\n")
    assert statuses(known, [writes]) == ["expected"]
    assert statuses(known, [both]) == ["failed"]
    with pytest.raises(ValueError, match=r"line 1: .*input-changed"):
        statuses("softmax/float32/width=5 only=input_changed")


def test_a_decline_does_not_excuse_a_failure_or_the_reverse(statuses):
    swapped = "declined softmax/float32/width=5\nfailed softmax/float32/width=6\n"
    assert statuses(swapped) == ["crashed", "failed", "passed"]


def test_a_line_holds_while_any_kernel_that_it_covers_fails(statuses):
    results = [result(5, "passed", kernel="slow"), result(5, "failed")]
    assert statuses("mine softmax/float32/width=5", results) == ["passed", "expected"]
    assert statuses("mine softmax/float32/width=5", results[:1]) == ["failed"]


def test_a_written_file_reads_back_whatever_the_kernels_are_called(statuses):
    results = [result(5, "failed", kernel="it's #1 [v2]"), result(5, "passed", kernel="b")]
    assert statuses(as_expect_file(results), results) == ["expected", "passed"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nsoftmax/float32/widht=5", "line 2: .*Did you mean 'width'"),
        ("fails mine softmax/float32/plain", "line 1: expected"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(statuses, content, message):
    with pytest.raises(ValueError, match=message):
        statuses(content)


@pytest.mark.parametrize("backend", ["my src/k.py:softmax", "./my src/k.py:softmax", "check"])
@pytest.mark.parametrize(
    "name",
    [
        "my src/k.py:softmax",
        "'my src/k.py:softmax/softmax'",
        "'./my src/../my src/k.py:softmax'",
        "'{folder}/my src/k.py:softmax'",
        "*/k.py:soft*",
    ],
)
def test_any_path_to_a_file_names_its_kernel(statuses, tmp_path, monkeypatch, backend, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my src").mkdir()
    (tmp_path / "my src/k.py").touch()
    results = [
        result(5, "failed", backend, "softmax"),
        result(5, "failed", "other/j.py:softmax", "softmax"),
        result(5, "failed", "check", "another"),
    ]
    line = f"failed {name.format(folder=tmp_path)} softmax/float32/width=5"
    assert statuses(line, results) == ["expected", "failed", "failed"]
    assert statuses(as_expect_file(results), results) == ["expected"] * 3


def test_a_case_that_was_not_judged_keeps_its_line(statuses):
    results = [result(5, "unjudged"), result(6, "passed")]
    assert statuses("failed softmax/*", results) == ["unjudged", "passed"]


def test_excusing_fails_nothing(tmp_path):
    (tmp_path / "known").write_text("failed softmax/float32/width=5\nsoftmax/float32/width=7")
    excused = Expectations(tmp_path / "known").excused(RESULTS)
    assert [each.status for each in excused] == ["expected", "declined", "passed"]
