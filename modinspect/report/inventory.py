"""What a file or a live model holds, name by name, before anything is counted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from modinspect.names import join
from modinspect.report.ranks import Placement
from modinspect.report.tensors import Kind, ModuleInfo, Section

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK_ELEMENTS = 1 << 20


class View(Struct, frozen=True, gc=False):
    """Where a dense tensor's elements lie. Only views of one `storage` can share."""

    storage: Hashable
    offset: int  # in bytes
    strides: tuple[int, ...]  # in elements
    itemsize: int


class Entry(Struct, frozen=True, kw_only=True, gc=False):
    """One name of one tensor."""

    name: str
    kind: Kind
    shape: tuple[int, ...] | None  # None while a lazy module has not run
    dtype: str | None  # as torch spells it, without the "torch."
    view: View | None = None
    nbytes: int | None = None  # for a tensor without a view, such as a sparse one
    parts: tuple[View, ...] = ()  # where a file keeps the pieces of a tensor without a view
    identity: Hashable | None = None  # equal for one object; None where the format cannot tell
    alias_of: str | None = None  # set on a name that metadata declares tied and does not store
    trainable: bool | None = None
    has_grad: bool | None = None
    layout: str | None = None  # "sparse_coo", "quantized", "meta", "lazy", a subclass's name
    shared_memory: bool = False
    placement: Placement | None = None
    is_state: bool = True  # False for a buffer that state_dict() leaves out
    stands_for: int | None = None  # the weights in it, where quantization has packed them
    omitted_zeros: int = 0  # of a sparse tensor, whose `read` gives only the values that it stores
    # The values in row-major order, as flat arrays of at most CHUNK_ELEMENTS. A dtype that numpy
    # lacks is widened, and a quantized tensor is dequantized. None where there are no values.
    read: Callable[[], Iterator[NDArray[Any]]] | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape or ())


# An "average" is an EMA or SWA copy of a model. "data" is any other group of tensors.
Role = Literal["model", "average", "optimizer", "data"]


class Companion(Struct, frozen=True):
    """A section of a checkpoint beside the one that was taken as the model."""

    key: str
    role: Role
    entries: tuple[Entry, ...]  # named as they are inside the section
    storage_bytes: dict[Hashable, int] = {}  # of a model: the storages that only it uses

    def qualified(self) -> list[Entry]:
        """Its entries with the section in front, as in `D.fc.weight`."""
        return [
            replace(
                e, name=join(self.key, e.name), alias_of=e.alias_of and join(self.key, e.alias_of)
            )
            for e in self.entries
        ]


class Opaque(Struct, frozen=True):
    """A value that only running code could make."""

    kind: str
    is_name: bool = False  # it is the class, function or dtype that `kind` names
    digest: Callable[[], bytes] | None = None  # of all that the file says about it


class Extras(Struct, frozen=True, kw_only=True):
    """What the model's section holds besides its tensors."""

    values: dict[str, Any] = {}  # plain data, in which there may be an Entry or an Opaque
    beside: dict[str, Any] = {}  # the same, of the tensors and arrays outside every model
    versions: dict[str, int] = {}  # of each module, as state_dict() notes them
    metadata: dict[str, str] = {}  # of a safetensors header


class Inventory(Struct, frozen=True, kw_only=True):
    format: str
    entries: tuple[Entry, ...]  # the model's section only
    modules: tuple[ModuleInfo, ...] = ()  # where the classes are known
    section: str | None = None
    section_path: tuple[str | int, ...] = ()  # the keys that lead from the file's root to `section`
    sections: tuple[Section, ...] = ()
    companions: tuple[Companion, ...] = ()  # none where --key chose the section
    weights_beside: tuple[str, ...] = ()  # the other sections with weights; none under --key
    choice: str | None = None  # the one of `notes` that says which section was taken, and why
    # By section, such as hyper_parameters. The most telling comes first.
    arguments: dict[str, dict[str, Any]] = {}
    saved_modules: tuple[str, ...] = ()  # the fqns that state_dict() notes beside the tensors
    extras: Callable[[], Extras] | None = None
    files: tuple[Path, ...] = ()  # all that were read
    file_bytes: int | None = None
    storage_bytes: dict[Hashable, int] = {}  # the size of each storage in a file
    pickle_globals: tuple[str, ...] = ()  # every `module.name` that unpickling would import
    pickle_protocols: tuple[int, ...] = ()
    outside_operators: tuple[str, ...] = ()  # of a program: those that reach outside the process
    declared_ties: tuple[tuple[str, ...], ...] = ()  # by metadata, whether stored or not
    unused: tuple[str, ...] | None = None  # of a built model: what its file stores in vain
    unused_elements: int = 0
    unread: tuple[str, ...] = ()  # a sentence for each part that should have been read and was not
    adapter: str | None = None  # a sentence with a PEFT adapter's base, rank and targets
    notes: tuple[str, ...] = ()  # what the format cannot tell, or a choice that was made

    def all_models(self, roles: Collection[Role] = ("model", "average")) -> tuple[Entry, ...]:
        """Every model's entries. Where there are several, each name begins with its section."""
        others = [other for other in self.companions if other.role in roles]
        if not others:
            return self.entries
        first = Companion(self.section or "", "model", self.entries)
        return tuple(entry for part in (first, *others) for entry in part.qualified())

    @property
    def holds_graph(self) -> bool:
        """A pickled GraphModule is source text, so its modules show only once it is loaded."""
        return any(name.startswith("torch.fx.") for name in self.pickle_globals)

    @property
    def holds_code(self) -> bool:
        return bool(self.modules) or self.holds_graph


class Neighbour(Struct, frozen=True, kw_only=True):
    """A further file of weights in a model's folder."""

    name: str  # its path from that folder
    stored: Inventory | None  # None for an unfetched copy of the model's weights in another format
    error: str | None = None
    is_training_state: bool = False


class Mismatch(Struct, frozen=True, kw_only=True):
    """How stored weights fit the model that they were loaded into."""

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    misshapen: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...] = ()  # name, file, model
    renames: tuple[tuple[str, str], ...] = ()  # likely: prefix in the file, prefix in the model
    conflicts: tuple[tuple[str, ...], ...] = ()  # names of one tied tensor with different values
    stripped: tuple[str, ...] = ()  # wrapper prefixes taken off the keys
    ignored: tuple[str, ...] = ()  # stored and unused, as the model's own loader expects
    prefix: str = ""  # under which the weights were found, and which the names here lack
    as_stored: Mismatch | None = None  # the plain fit, if the weights were under a prefix
