import re
from collections.abc import Iterator

from modinspect.formats.pickle_names import dangerous, refused_by_weights_only
from modinspect.rules.facts import Facts
from modinspect.rules.rule import Fault, rule
from modinspect.text import some

_NOT_FOR_TORCH_LOAD = ("torchscript", "pt2", "dcp")


@rule("error")
def unsafe_pickle(facts: Facts) -> Iterator[Fault]:
    """A pickle that would call something like `os.system` or `eval`.

    Loading the file with `weights_only=False` runs whatever it names. The finding lists the names
    that run code or reach files, processes or the network. Nothing is run to find them.

    Do not load the file. Get the weights from their source, as safetensors if you can.

    Any other name that `weights_only=True` refuses, such as `argparse.Namespace`, a numpy scalar or
    a model's class, gives a note. No list of dangerous names is complete, so a note is no proof
    that a file is safe.
    """
    if facts.stored is None:
        return
    names = facts.stored.pickle_globals
    if found := dangerous(names):
        # Pickle stores `os.system` under the name of the platform's own module.
        spelled = [re.sub(r"^(posix|nt)\.(.*)", r"os.\2 (as \g<0>)", name) for name in found]
        yield Fault(
            subjects=tuple(found),
            message=f"Unpickling this file would call {some(spelled)}.",
            fix="Do not load it. Get the weights from their source, as safetensors if you can.",
        )
    elif facts.stored.format not in _NOT_FOR_TORCH_LOAD and (
        found := refused_by_weights_only(names)
    ):
        yield Fault(
            subjects=tuple(found),
            message="torch.load will refuse this file under weights_only=True, its default, "
            "because of these names.",
            fix="Save only a state dict and plain Python values, or use safetensors.",
            severity="note",
        )
