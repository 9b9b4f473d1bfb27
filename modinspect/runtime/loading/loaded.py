"""A live model, with what was learnt while loading it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from msgspec import Struct
from torch import jit, nn

from modinspect.compare import mismatch as mismatches
from modinspect.errors import InspectError
from modinspect.report.inventory import Entry, Inventory, Mismatch
from modinspect.runtime import libraries, private
from modinspect.runtime.model.extra_state import live_extras
from modinspect.runtime.model.imports import NO_IMPORTS, Imports
from modinspect.runtime.model.inputs import Inputs
from modinspect.runtime.model.inventory import entries_of, modules_of
from modinspect.runtime.model.parallel import refuse_first_fsdp
from modinspect.runtime.model.tree import Tree, type_name, unwrap
from modinspect.runtime.private.wrappers import is_offloaded
from modinspect.settings.options import Options
from modinspect.tensors.sharing import Census


class WeightsOnly(InspectError):
    """The file holds tensors and nothing that can run."""

    def __init__(self, message: str, inventory: Inventory) -> None:
        super().__init__(message)
        self.inventory = inventory


class Loaded(Struct, frozen=True, kw_only=True):
    module: nn.Module
    format: str
    stored: Inventory | None = None  # of the file that the weights came from
    inputs: Inputs | None = None  # those that came with the model
    mismatch: Mismatch | None = None
    constants: tuple[Entry, ...] = ()  # a graph's tensors that are no parameters or buffers
    fixed_mode: bool = False  # a graph that train() and eval() cannot change
    through_wrappers: bool = False  # call DDP itself, with its collectives, not the model in it
    is_watched: bool = False  # in a script, which knows all the wrappers around it
    notes: tuple[str, ...] = ()
    adapter: str | None = None  # a sentence with a PEFT adapter's base, rank and targets
    imports: Imports = NO_IMPORTS  # to enter whenever the model's own code runs

    @classmethod
    def of(cls, module: nn.Module, format: str) -> Self:
        if not private.is_initialised(module):
            raise InspectError(f"{type(module).__name__} never called super().__init__().")
        frozen = not hasattr(module, "training")
        traced = isinstance(module, private.TracedModule)
        return cls(module=module, format=format, fixed_mode=frozen or traced)

    def inventory(self, tree: Tree | None = None, *, gradients: bool = False) -> Inventory:
        tree = tree or Tree(self.module)
        if not self.is_watched:
            refuse_first_fsdp(tree)
        stored = self.stored
        ties = (*(stored.declared_ties if stored else ()), *libraries.declared_ties(tree))
        fit = self.mismatch
        unused = fit.unexpected + fit.ignored if fit and stored else None
        with self.imports:
            modules = modules_of(tree)
        return Inventory(
            format=self.format,
            entries=(*entries_of(tree, gradients=gradients), *self.constants),
            modules=modules,
            section=stored.section if stored else None,
            sections=stored.sections if stored else (),
            file_bytes=stored.file_bytes if stored else None,
            declared_ties=tuple({frozenset(tie): tie for tie in ties}.values()),
            extras=partial(live_extras, tree),
            unused=unused,
            unused_elements=_unused_elements(stored, fit) if fit and stored else 0,
            notes=self.notes,
            adapter=self.adapter,
        )

    def method(self, name: str) -> Callable[..., Any]:
        """What to call for `--method`."""
        root = unwrap(self.module)
        if isinstance(root, jit.ScriptModule):
            if (method := private.script_method(root, name)) is None:
                known = ", ".join(private.script_methods(root))
                choice = f"Choose with --method: {known}." if known else "It has none."
                raise InspectError(f"{type_name(root)} has no method {name}. {choice}")
            name = method.name
        elif not callable(getattr(root, name, None)):
            raise InspectError(f"{type_name(root)} has no method {name}.")
        elif getattr(getattr(root, name), "__func__", None) is nn.Module.forward:
            raise InspectError(f"{type_name(root)} has no forward. Name a method with --method.")
        if name == "forward":
            return self.module if self.through_wrappers else root
        return libraries.owner(root).method(root, name)  # type: ignore[no-any-return]

    def device(self, tree: Tree | None = None, options: Options | None = None) -> torch.device:
        """Where the inputs go."""
        if options is not None and options.device:
            return parse_device(options.device, available=False)
        devices = (tensor.device for _, _, tensor in (tree or Tree(self.module)).tensors())
        return next((device for device in devices if device.type != "meta"), torch.device("cpu"))

    def weightless(self, tree: Tree) -> bool:
        """Whether the model was built on the meta device or from fake tensors."""
        first = next((tensor for _, kind, tensor in tree.tensors() if kind == "parameter"), None)
        has_none = first is not None and (first.is_meta or isinstance(first, private.FakeTensor))
        return has_none and not any(map(is_offloaded, tree.modules))


def _unused_elements(stored: Inventory, fit: Mismatch) -> int:
    """Those that no used name shares."""
    spare = {start + name for name in fit.unexpected + fit.ignored for start in ("", fit.prefix)}
    if not spare:
        return 0
    names, _ = mismatches.without_wrappers([entry.name for entry in stored.entries], spare)
    used = [entry for entry in stored.entries if names[entry.name] not in spare]
    return Census(stored.entries).stored()[0] - Census(used).stored()[0]


def parse_device(text: str, *, available: bool) -> torch.device:
    spelled = text.strip().lower().replace("gpu", "cuda")
    try:
        device = torch.device(f"cuda:{spelled}" if spelled.isdigit() else spelled)
    except RuntimeError as error:
        raise InspectError(f"--device {text} is no device. Try cpu, cuda:0 or mps.") from error
    if device.type == "meta":
        raise InspectError("To run without weights, use --fake and not --device meta.")
    if available and device.type != "cpu":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InspectError(f"--device {text} is not available to this torch.") from error
    return device


def misfit(loaded: Loaded) -> str | None:
    """Why the weights cannot stand for the model. Spare keys alone do no harm."""
    mismatch = loaded.mismatch
    if mismatch is None or not (mismatch.missing or mismatch.misshapen):
        return None
    lines = ["The weights do not fit the model.", *mismatches.explain(mismatch), *loaded.notes]
    return "\n".join([*lines, "Check --model, --init and --key."])
