import pytest
import torch

import modinspect


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def findings():
    """All that a full lint finds, so that an echo from another rule fails a test too."""

    def run(model, *args, **options):
        report = modinspect.lint(model, args, options.pop("kwargs", None), **options)
        assert report.error is None
        return list(report.findings)

    return run


@pytest.fixture
def finding(findings):
    def run(rule, severity, *args, **options):
        (found,) = findings(*args, **options)
        assert (found.rule, found.severity) == (rule, severity)
        return found

    return run
