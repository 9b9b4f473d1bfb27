"""`lint` as JUnit XML: a suite for each model, and a case for each finding or skipped rule."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from modinspect.render import Display
from modinspect.render.lint_facts import source_line, subject_line, was_read, whole_text
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable, printable_lines

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report, display: Display) -> str:
    root = Element("testsuites", name="modinspect")
    root.extend([_suite(model) for model in report.models])
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(model: ModelReport) -> Element:
    target = printable(model.target)
    suite = Element("testsuite", name=target)
    seen: Counter[str] = Counter()

    def case(name: str) -> Element:
        seen[name] += 1  # some readers keep only the first of two cases with one name
        unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
        return SubElement(suite, "testcase", classname=target, name=printable(unique))

    if model.error:
        error = SubElement(case("lint"), "error", message=_first_line(model.error))
        error.text = _lines(model.error)
    elif was_read(model) and not model.findings:
        case("the rules that ran" if model.skipped else "lint")
    for finding in model.findings:
        parent = case(": ".join(filter(None, (finding.rule, subject_line(finding)))))
        if finding.severity == "note":
            detail = SubElement(parent, "system-out")
        else:
            message = _first_line(finding.message)
            detail = SubElement(parent, "failure", type=finding.severity, message=message)
        place = f"\nAt {source_line(finding)}" if finding.file else ""
        detail.text = _lines(whole_text(model.target, finding) + place)
    for skipped in model.skipped:
        SubElement(case(skipped.rule), "skipped", message=printable(skipped.reason))
    return suite


def _first_line(text: str) -> str:
    return printable_lines(text)[0]


def _lines(text: str) -> str:
    """XML cannot hold control characters, even as references."""
    return "\n".join(printable_lines(text))
