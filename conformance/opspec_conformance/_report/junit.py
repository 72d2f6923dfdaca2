"""A report as JUnit XML, which CI services display."""

from collections.abc import Callable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from opspec_conformance._diagnosis.causes import Cause, causes_by_failure, harm
from opspec_conformance._diagnosis.symptoms import kind
from opspec_conformance._report import text
from opspec_conformance._results import Result, by_subject

_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(
    results: Sequence[Result],
    causes: Sequence[Cause],
    errors: Sequence[str],
    notes: Sequence[str],
    replay: Callable[[Result], str],
) -> str:
    """A suite for each kernel, and a test for each case."""
    root, cause_of = Element("testsuites", name="opspec"), causes_by_failure(causes)
    for (op, backend, kernel, device), found in by_subject(results).items():
        name = f"{backend}.{kernel}.{op}" + ("" if device == "cpu" else f".{device}")
        suite = _add(root, "testsuite", name=name)
        if declared := [note for note in notes if note.startswith(text.declared(kernel))]:
            properties = _add(suite, "properties")
            for note in dict.fromkeys(declared):
                _add(properties, "property", name="declaration", value=note)
        for result in found:
            test = _add(suite, "testcase", classname=name, name=result.case)
            if result.is_failure:
                own = [causes[i] for i in cause_of.get((result.subject, result.case), [])]
                _add_failure(test, result, own, replay(result))
            elif result.status != "passed":
                _add_outcome(test, "skipped", result.note or "a known failure")
    if errors:
        suite = _add(root, "testsuite", name="opspec")
        for error in errors:
            test = _add(suite, "testcase", classname="opspec", name=error.partition(" ")[0])
            _add_outcome(test, "error", error)
    for group in (root, *root):
        for name, tag in _COUNTS.items():
            group.set(name, str(len(list(group.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


def _add_failure(test: Element, result: Result, causes: list[Cause], replay: str) -> None:
    """The message is about the most harmful of the case's causes."""
    cause = min(causes, key=harm, default=None)
    mistake = cause.suggestion.mistake if cause and cause.suggestion else None
    about = cause and kind(cause.smallest.findings[0])
    first = min(result.findings, key=lambda finding: kind(finding) != about)
    tag = "failure" if result.status == "failed" else "error"
    details = [*text.evidence(result), f"Replay: {text.printable(replay)}"]
    _add_outcome(test, tag, mistake or first.message, details, type=first.rule)


def _add_outcome(
    test: Element, tag: str, message: str, details: Sequence[str] = (), **attributes: str
) -> None:
    """Some services show the attribute `message`, and GitLab shows only the text."""
    outcome = _add(test, tag, **attributes, message=message)
    outcome.text = "\n".join([text.printable(message), *details])


def _add(parent: Element, tag: str, /, **attributes: str) -> Element:
    """XML cannot hold control characters, even escaped."""
    return SubElement(parent, tag, {name: text.printable(v) for name, v in attributes.items()})
