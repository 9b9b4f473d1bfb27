"""Which of the modules that a script calls are its models, and what to call each."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from modinspect.facts import Place
from modinspect.names import grouped
from modinspect.report.inventory import Inventory
from modinspect.report.trace import Trace
from modinspect.runtime import private
from modinspect.runtime.loading import Loaded
from modinspect.runtime.model.hiding import as_written, hidden_in, trained_under_first_fsdp
from modinspect.runtime.model.parallel import stand_ins
from modinspect.runtime.model.tree import Tree, is_container, type_name, unwrap
from modinspect.runtime.private.distributed import is_ddp, is_dtensor, is_first_fsdp
from modinspect.runtime.private.watching import Loss, is_compiled
from modinspect.runtime.private.wrappers import deepspeed_engine
from modinspect.runtime.probes.attributes import Attributes, Held
from modinspect.runtime.recording.naming import Names
from modinspect.runtime.watching import stack
from modinspect.runtime.watching.batches import Batch

# `nn.CrossEntropyLoss()(a, b)` is a new module in each step.
_MOST_OTHERS = 1000


class Model:
    """A model of the script's, with what has been kept of its calls."""

    def __init__(self, root: nn.Module, variable: str | None, wrappers: list[Any]) -> None:
        self.root, self.variable = root, variable
        self.type = type_name(root)
        self.tree = Tree(root)
        self.ddp: Any = next(filter(is_ddp, wrappers), None)
        self.is_compiled = any(
            map(is_compiled, (*wrappers, *self.tree.wrappers, *self.tree.modules))
        )
        self.wrappers: list[Any] = list(dict.fromkeys((*wrappers, *self.tree.wrappers)))
        self.engine = deepspeed_engine(self.wrappers)
        self.first_fsdp: Any = next(filter(is_first_fsdp, self.wrappers), None)
        self.hidden = hidden_in(self.tree, wrappers)
        self.is_sharded = any(map(is_dtensor, self.parameters().values())) or bool(self.hidden)
        self.called: set[int] = set()  # the ids of modules that ran
        self.trace: Trace | None = None
        self.batch: Batch | None = None  # of a call in training, if there was one
        self.inventory: Inventory | None = None  # taken early if it needs the process group
        self.used_with_grad = False
        self.called_at: Place | None = None  # in training, if it was
        self.feeds: set[Model] = set()  # the models that take its output, with its graph
        self.fed_at: set[Place | None] = set()  # the calls whose inputs were traced back
        self.plain_leaves: dict[int, Held] = {}  # attributes that require grad, by their ids

    @property
    def has_backward(self) -> bool:
        return self.trace is not None and bool(self.trace.run and self.trace.run.backward)

    def keep_inventory(self) -> None:
        """Of shards it takes the process group, and to read their values takes every rank."""
        if self.is_sharded and self.inventory is None:
            inventory = replace(Loaded.of(self.root, "module"), is_watched=True).inventory()
            whole = as_written(inventory.entries, self.tree, self.wrappers)
            is_whole = self.hidden and "values" not in self.hidden
            entries = whole if is_whole else tuple(replace(entry, read=None) for entry in whole)
            self.inventory = replace(inventory, entries=entries)

    def find_plain_leaves(self) -> None:
        if "parameters" in self.hidden:
            return
        held = (names[0] for names in Attributes(self.tree).tensors.values())
        leaves = (each for each in held if each.tensor.requires_grad and each.tensor.is_leaf)
        self.plain_leaves = {
            id(each.tensor): each for each in leaves if not isinstance(each.tensor, nn.Parameter)
        }

    def parameters(self) -> dict[str, Tensor]:
        """Read anew, each under its first name. Under FSDP, the shards."""
        if self.first_fsdp is not None:
            return trained_under_first_fsdp(self.tree, self.wrappers)
        sharded = stand_ins(self.tree)
        named = self.tree.parameters().items()
        return {name: sharded.get(id(t), t) for name, t in named if not nn.parameter.is_lazy(t)}

    def parameter_ids(self) -> set[int]:
        return set(map(id, self.parameters().values()))


class Models:
    """`being_trained` gives the ids of the tensors that an optimizer holds now."""

    def __init__(self, names: Names, being_trained: Callable[[], set[int]]) -> None:
        self._being_trained = being_trained
        self.all: list[Model] = []
        self.fresh: list[Model] = []  # added since the caller last emptied this
        self.replaced: list[Model] = []  # dropped since then
        self._names = names
        self._of: dict[int, Model] = {}  # by the id of any module in it
        self._others: dict[int, nn.Module] = {}  # losses, metrics and transforms

    def of(self, module: nn.Module) -> Model | None:
        """The model of a module that was called outside every model."""
        key = id(module)
        if key not in self._of and key not in self._others:
            root = _owner(module)
            if root is None:
                if len(self._others) > _MOST_OTHERS:
                    self._forget_others()
                self._others[key] = module
            elif known := next((model for model in self.all if model.root is root), None):
                self.refresh(known)
            else:
                self._add(root)
        return self._of.get(key)

    def add_owners(self, tensors: list[Tensor]) -> list[Model]:
        """The models of these parameters, which ran with no call, as in `model.forward(x)`."""
        named = [held for _, held in module_variables()]
        holders = [m for m in map(unwrap, _running() + named) if id(m) not in self._of]
        missing, added = set(map(id, tensors)), []
        for holder in sorted(holders, key=lambda holder: -len(Tree(holder).modules)):
            own = {id(tensor) for _, _, tensor in Tree(holder).tensors()}
            if not own.isdisjoint(missing) and _is_model(holder):
                missing -= own
                added.append(self._add(holder))
        return added

    def refresh(self, model: Model) -> None:
        """A script may add or replace layers at any time."""
        before, model.tree = model.tree, Tree(model.root)
        for key in before.names.keys() - model.tree.names.keys():
            self._of.pop(key, None)  # the id may go to another object
        self._names.add(model.tree, model.type)
        self._of |= {key: model for key in model.tree.names if key not in self._of}

    def distinct(self) -> list[Model]:
        """Without one that was called alone, and trained as a part of another."""

        def is_part(model: Model) -> bool:
            around = (m for m in self.all if m is not model and id(model.root) in m.tree.names)
            return any(other.has_backward or not model.has_backward for other in around)

        return [model for model in self.all if not is_part(model)]

    def _add(self, root: nn.Module) -> Model:
        variables = module_variables()
        holding = [(name, held) for name, held in variables if unwrap(held) is root]
        outer = [held for _, held in holding] + [m for m in _running() if unwrap(m) is root]
        wrappers = [wrapper for held in outer for wrapper in Tree(held).wrappers]
        model = Model(root, holding[0][0] if holding else None, wrappers)
        # A script may make a copy for each task or client. The latest then stands for them all.
        named = {id(unwrap(held)) for _, held in variables}
        for earlier in [m for m in self.all if m.variable and id(m.root) not in named]:
            same = (earlier.variable, earlier.type) == (model.variable, model.type)
            if same and self._being_trained().isdisjoint(earlier.parameter_ids()):
                self.all.remove(earlier)
                self.replaced.append(earlier)
                self._of = {key: m for key, m in self._of.items() if m is not earlier}
        self.all.append(model)
        self.fresh.append(model)
        self.refresh(model)
        return model

    def _forget_others(self) -> None:
        self._others.clear()
        known = self._names.by_id
        for key in [key for key, name in known.items() if name.module() is None]:
            del known[key]


def titles(models: list[Model]) -> dict[Model, str]:
    """Each model's class. Several of one class are told apart by their variables, or numbered."""
    named = {}
    for alike in grouped(models, lambda model: model.type):
        variables = Counter(model.variable for model in alike)
        for number, model in enumerate(alike, start=1):
            mark = model.variable if variables[model.variable] == 1 else None
            named[model] = f"{model.type} ({mark or number})" if alike[1:] else model.type
    return named


def is_criterion(module: Any) -> bool:
    """A loss or a metric, which may hold a network: that is then a model of its own."""
    bases = type(module).__mro__
    named = type_name(module).endswith(("Loss", "Criterion", "Metric"))
    metric = any(base.__module__.startswith("torchmetrics.") for base in bases)
    wraps_model = type_name(module).endswith(("WithLoss", "AndLoss"))
    return isinstance(module, Loss) or metric or (named and not wraps_model)


def _owner(module: nn.Module) -> nn.Module | None:
    """Lightning, and a script that calls `model.encode(x)`, never call the model itself."""
    for holder in map(unwrap, reversed(_running())):
        is_outer = holder is not module and private.is_initialised(holder)
        if is_outer and _is_model(holder) and _holds(holder, module):
            return holder
    if not _is_model(module):
        return None
    # `model.encoder(x)`, unless the script has a name for that part.
    named = [unwrap(held) for _, held in module_variables(parts=False)]
    if any(held is module for held in named):
        return module
    holders = [held for held in named if _is_model(held) and _holds(held, module)]
    return max(holders, key=lambda holder: len(Tree(holder).modules), default=module)


def module_variables(*, parts: bool = True) -> list[tuple[str, nn.Module]]:
    return [
        (name, value)
        for name, value in stack.variables()
        if issubclass(type(value), nn.Module)
        and private.is_initialised(value)
        and name != "self"
        and (parts or "[" not in name)
    ]


def _running() -> list[nn.Module]:
    """The modules whose methods are running, from the innermost outward."""
    return [held for held in stack.selves() if issubclass(type(held), nn.Module)]


def _holds(holder: nn.Module, module: nn.Module) -> bool:
    return id(module) in Tree(holder).names


def _is_model(module: nn.Module) -> bool:
    if is_container(module):
        return False
    if is_criterion(module):
        # With weights of its own to train, as a centre loss has, it is one all the same.
        own = private.own_parameters(module).items()
        return any(tensor is not None and tensor.requires_grad for _, tensor in own)
    tree = Tree(module)
    quantized = any("quantized" in type(inner).__module__ for inner in tree.modules)
    return quantized or any(kind == "parameter" for _, kind, _ in tree.tensors())
