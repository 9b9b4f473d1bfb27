"""Models on the Hugging Face Hub, listed without torch and without their weights."""

from importlib.util import find_spec

from modinspect.errors import InspectError
from modinspect.progress import progress
from modinspect.report.inventory import Inventory
from modinspect.settings.targets import Hub


def read_inventory(hub: Hub, key: str | None = None) -> Inventory:
    """Names, shapes and ties. It has no values: those take a download."""
    if find_spec("huggingface_hub") is None:
        raise InspectError(
            f"{hub} needs huggingface_hub, which is not installed.\n"
            "Install it with `pip install huggingface_hub`, or with modinspect's [hf] extra."
        )
    from modinspect.hub.headers import read_headers

    with progress(f"Reading {hub}"):
        return read_headers(hub, key)
