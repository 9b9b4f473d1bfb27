import pytest

import modinspect


@pytest.fixture
def cost():
    """Trace with --cost, and check what must hold for every model."""

    def run(model, *args, **options):
        report = modinspect.trace(model, args, cost=True, **options)
        assert report.error is None
        for call in report.calls:
            inside = [child for child in report.calls if child.parent == call.id]
            for record, fields in ("flops", "forward backward"), ("memory", "output saved"):
                for field in fields.split():
                    own = getattr(getattr(call, f"self_{record}"), field)
                    if own is not None:
                        children = sum(getattr(getattr(c, record), field) for c in inside)
                        assert own >= 0
                        assert own + children == getattr(getattr(call, record), field)
        return report

    return run
