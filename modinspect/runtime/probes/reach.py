"""What code could get to a part of a model that this forward pass left idle."""

import inspect
import re
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

from torch import fx, jit, nn

from modinspect.runtime.probes.mentions import ANY, Mention, functions_of, mentions
from modinspect.runtime.probes.methods import calls_by_name

# `forward` is code that this run may have passed through, and `argument` is such code behind an
# argument. `training` and `method` are other methods, with and without a name that says training.
Way = Literal["forward", "argument", "training", "method", "unknown"]

_TRAINING = re.compile(
    r"loss|log_?prob|likelihood|elbo|(^|_)(kl|kld|nll|step|fit|learn)($|_)|penalty|regulari"
    r"|^train(ing)?_|_train$|criterion|objective"
)
_NEVER_TRAINING = re.compile(
    r"^(on|set|from|get_\w*(embeddings|classifier)|validation|test)(_|$)"
    r"|^(train|to|predict|predict_step)$"
    r"|(^|_)init($|_)|initiali[sz]e|reset|build|load|save|state_dict|repr($|_)|freeze|prune|resize"
    r"|(^|_)tie|fuse|optimizer|param|flops|setup|weight_decay|checkpointing|generate|export"
    r"|forward_intermediates"
)


class Route(NamedTuple):
    way: Way
    method: str  # the one that the route starts from
    to_result: bool = False  # it leads to a use of what the part returned


class Reach:
    """Follows names from method to method, along the modules from the root to one owner.

    `called` has the ids of the modules whose forward ran.
    """

    def __init__(self, chain: list[Any], method: str, called: Collection[int]) -> None:
        self._chain = chain
        self._routes: dict[str, list[Route]] = {}
        self._visited: set[tuple[int, str]] = set()
        self._optional: list[tuple[int, str]] = []
        self._follow(0, method, Route("forward", method))
        for depth, module in enumerate(chain[1:], 1):
            if id(module) in called:
                self._follow(depth, "forward", Route("forward", method))
        while self._optional:
            self._follow(*self._optional.pop(), Route("argument", method))
        for depth, module in enumerate(chain):
            for name in filter(_TRAINING.search, _public_methods(module)):
                self._follow(depth, name, Route("training", name))
        for name in _public_methods(chain[0]):
            self._follow(0, name, Route("method", name))

    def routes_to(self, attribute: str) -> list[Route]:
        """Those to an attribute of the last module, which is empty if no code mentions it."""
        if isinstance(self._chain[-1], jit.ScriptModule | fx.GraphModule):
            return [Route("unknown", "")]
        found = self._routes.get(attribute, [])
        dynamic = (r for r in self._routes.get(ANY, ()) if r.way != "method" and not r.to_result)
        guesses = [r._replace(way="unknown") if r.way == "forward" else r for r in dynamic]
        # A part that is called by name, in a branch that is switched off, is not found otherwise.
        return found or ([] if guesses and calls_by_name(self._chain[-1], attribute) else guesses)

    def _follow(self, depth: int, method: str, route: Route) -> None:
        if (depth, method) in self._visited:
            return
        self._visited.add((depth, method))
        last = len(self._chain) - 1
        for mention in sorted(_mentions_in(self._chain[depth], method)):
            optional = mention.optional and route.way == "forward"
            if depth == last or not mention.on_self:
                way = "argument" if optional else route.way
                found = Route(way, route.method, mention.result)
                self._routes.setdefault(mention.name, []).append(found)
            if optional and mention.result and mention.on_self and depth == last:
                # What a helper returns is used behind an argument, and so is what went into it.
                for inner in _mentions_in(self._chain[depth], mention.name):
                    if inner.result:
                        found = Route("argument", route.method, to_result=True)
                        self._routes.setdefault(inner.name, []).append(found)
            for callee in () if mention.result else self._callees(depth, mention):
                if optional:
                    self._optional.append(callee)
                elif callee[1] != "forward" or route.way != "forward":
                    self._follow(*callee, route)

    def _callees(self, depth: int, mention: Mention) -> Iterator[tuple[int, str]]:
        deeper = range(depth + 1, len(self._chain))
        yield from ((each, mention.name) for each in ([depth] if mention.on_self else deeper))
        child = dict(self._chain[depth].named_children()).get(mention.name) if deeper else None
        if child is not None and any(self._chain[depth + 1] is m for m in _through_lists(child)):
            yield depth + 1, "forward"


def _through_lists(module: Any) -> Iterator[Any]:
    yield module
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        for child in module.children():
            yield from _through_lists(child)


def _public_methods(module: Any) -> list[str]:
    names = {name for name, each in functions_of(type(module)) if inspect.isfunction(each)}
    return sorted(n for n in names if not n.startswith("_") and not _NEVER_TRAINING.search(n))


def _mentions_in(module: Any, method: str) -> set[Mention]:
    """In the method, and in those that it overrides and calls through `super()`."""
    found: set[Mention] = set()
    for base in type(module).__mro__:
        member = vars(base).get(method) if base is not nn.Module else None
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            if "decorate_context" in function.__code__.co_name:
                break  # @torch.no_grad(): nothing in it can train
            function = inspect.unwrap(function)
            found |= mentions(function, module)
            if "super" not in function.__code__.co_names:
                break
    return found
