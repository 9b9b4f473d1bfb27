"""`lint` as SARIF 2.1.0, for code scanning."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from modinspect.render import Display
from modinspect.render.ci.locations import Repository
from modinspect.render.lint_facts import SHOWN_SUBJECTS, was_read, whole_text
from modinspect.report.findings import Finding
from modinspect.report.model import ModelReport, Report
from modinspect.rules import RULES
from modinspect.text import printable_lines

Json = dict[str, Any]

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


def render(report: Report, display: Display) -> str:
    repository = Repository()
    found = (finding.rule for model in report.models for finding in model.findings)
    rules = list(dict.fromkeys((*RULES, *found)))
    seen: Counter[str] = Counter()
    results = [
        {
            "ruleId": finding.rule,
            "ruleIndex": rules.index(finding.rule),
            "level": finding.severity,
            "message": _message(whole_text(model, finding)),
            "locations": [_location(model, finding, repository)],
            "partialFingerprints": {
                "modinspect/v1": _fingerprint(repository.target_name(model.target), finding, seen)
            },
        }
        for model in report.models
        for finding in model.findings
    ]
    invocation = {
        "executionSuccessful": not any(model.error for model in report.models),
        "toolExecutionNotifications": [n for model in report.models for n in _notifications(model)],
    }
    driver = {"name": "modinspect", "version": version("modinspect"), "rules": [*map(_rule, rules)]}
    run = {"tool": {"driver": driver}, "invocations": [invocation], "results": results}
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> Json:
    if (rule := RULES.get(name)) is None:
        return {"id": name}
    return {
        "id": name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": rule.explanation.partition("\n\n")[0]},
        "help": {"text": rule.explanation},
        "defaultConfiguration": {"level": rule.severity},
    }


def _message(text: str) -> Json:
    """In SARIF, `[text](target)` would be a link."""
    return {"text": "\n".join(printable_lines(text)).replace("](", "\\](")}


def _location(model: ModelReport, finding: Finding, repository: Repository) -> Json:
    names = dict.fromkeys(filter(None, finding.subjects[:SHOWN_SUBJECTS])) or [model.target]
    file, line = repository.locate(model.target, finding)
    return {
        # Code scanning refuses a result without a file. A model on the Hub has only its name.
        "physicalLocation": {
            "artifactLocation": {
                "uri": quote(file or model.target, errors="surrogateescape"),
                "uriBaseId": "%SRCROOT%",
            },
            "region": {"startLine": line or 1},
        },
        "logicalLocations": [{"fullyQualifiedName": name} for name in names],
    }


def _fingerprint(target: str, finding: Finding, seen: Counter[str]) -> str:
    """Free of line numbers and wording, so that an alert outlives edits and upgrades."""
    identity = json.dumps([finding.rule, target, sorted(finding.subjects)])
    seen[identity] += 1
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}:{seen[identity]}"


def _notifications(model: ModelReport) -> Iterator[Json]:
    if model.error:
        yield {"level": "error", "message": _message(f"{model.target}: {model.error}")}
    for skipped in model.skipped:
        yield {
            "level": "note" if was_read(model) else "warning",
            "message": _message(f"{model.target}: {skipped.rule} was skipped: {skipped.reason}"),
            "associatedRule": {"id": skipped.rule},
        }
