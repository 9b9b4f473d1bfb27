"""transformers: folders with its config, and what its classes say of themselves."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import nn

from modinspect.errors import InspectError, Refused
from modinspect.formats import weights_file
from modinspect.formats.folders import VARIANT
from modinspect.formats.hub_folder import CONFIG
from modinspect.report.inventory import Inventory, Mismatch
from modinspect.runtime.libraries.library import (
    Library,
    Pretrained,
    config_in,
    failing_as,
    quiet,
    reported_fit,
)
from modinspect.runtime.libraries.transformers import inputs as described
from modinspect.settings.assignments import assign_fields, check_names, nested
from modinspect.settings.options import Options
from modinspect.text import some

# Published weights often lack a tensor or two that only training uses.
_TOLERATED_SHARE_MISSING = 0.02
_LOADING_ARGUMENTS = ("attn_implementation", "experts_implementation", "torch_dtype")
# Buffers that older releases saved, and that today's models work out or do without.
_STALE = (r"position_ids$", r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")
# Their classes are named like causal ones, and they attend both ways.
_BIDIRECTIONAL = ("cpmant", "xlm", "xlnet", "flaubert")


class Transformers(Library):
    name = "transformers"
    packages = ("transformers",)

    def builder(self, cls: type) -> Callable[..., nn.Module] | None:
        is_stock = cls.__module__.startswith("transformers.") and getattr(cls, "config_class", None)
        return partial(_construct, cls) if is_stock else None

    def builds(self, folder: Path, options: Options) -> bool:
        return not config_in(folder).keys().isdisjoint(("model_type", "architectures"))

    def build(self, folder: Path, options: Options) -> nn.Module:
        with quiet(self.imported()) as transformers:
            cls, config = _class_and_config(transformers, folder, options)
            if hasattr(cls, "from_config"):
                model: nn.Module = cls.from_config(config, trust_remote_code=options.trust)
            else:
                model = cls._from_config(config)  # as the auto classes do
        return model

    def load(self, folder: Path, stored: Inventory, options: Options) -> Pretrained:
        failing = failing_as(f"transformers could not load {folder}")
        with quiet(self.imported()) as transformers, failing:
            cls, config = _class_and_config(transformers, folder, options)
            model, fit = cls.from_pretrained(
                folder,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=options.trust,
                variant=_variant(folder),
            )
        mismatch = reported_fit(fit)
        mismatch = replace(mismatch, ignored=_ignored(model, stored, mismatch.unexpected))
        missing = mismatch.missing
        if mismatch.misshapen or len(missing) > _TOLERATED_SHARE_MISSING * len(stored.entries):
            return Pretrained(model, mismatch)
        notes = (f"Not in the file, so freshly initialised: {some(missing)}.",) if missing else ()
        # The heads of other tasks, such as BERT's pooler, are no fault.
        return Pretrained(model, Mismatch(ignored=mismatch.unexpected + mismatch.ignored), notes)

    def owns(self, module: Any) -> bool:
        return hasattr(type(module), "main_input_name") and hasattr(module, "config")

    described_inputs = staticmethod(described.input_sets)
    token_ids = staticmethod(described.token_ids)
    arrange_values = staticmethod(described.arrange_values)

    def current_names(self, model: Any, keys: Iterable[str]) -> dict[str, str | None]:
        conversions = import_module("transformers.conversion_mapping")
        loading = import_module("transformers.core_model_loading")
        renamings = [
            each
            for each in conversions.get_model_conversion_mapping(model)
            if isinstance(each, loading.WeightRenaming)
        ]
        dropped = _dropped(model)
        return {
            key: None if dropped.search(key) else loading.rename_source_key(key, renamings, [])[0]
            for key in keys
        }

    def declared_ties(self, model: Any) -> list[tuple[str, ...]]:
        try:
            sources = model.get_expanded_tied_weights_keys(all_submodels=True)
        except (AttributeError, ValueError):  # an older release, or a layer that is gone
            return []
        ties: dict[str, list[str]] = {}
        # from_pretrained gives up a tie for which the file holds two different tensors.
        kept = getattr(model, "all_tied_weights_keys", sources)
        for name, source in sources.items():
            if name in kept:
                ties.setdefault(source, [source]).append(name)
        return [tuple(names) for names in ties.values()]

    def is_causal(self, model: Any) -> bool:
        config = model.config
        names = (cls.__name__ for cls in type(model).__mro__)
        named_so = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
        if not named_so or config.is_encoder_decoder:
            return False
        if config.model_type in _BIDIRECTIONAL or getattr(config, "is_causal", True) is False:
            return False
        if getattr(config, "use_bidirectional_attention", False):
            return False
        # An encoder's class, such as BERT's, is causal only if its config makes it a decoder.
        told = {vars(m)["is_causal"] for m in model.modules() if "is_causal" in vars(m)}
        return True in told if told else bool(getattr(config, "is_decoder", True))

    def turn_on_checkpointing(self, model: Any) -> bool:
        if not getattr(model, "supports_gradient_checkpointing", False):
            return False
        # The switch was renamed during the fifth major release.
        newer = getattr(model, "activation_checkpointing_enable", None)
        (newer or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return True


def _construct(cls: Any, /, **init: Any) -> nn.Module:
    """Settings go to the config's constructor, which works out others from them."""
    settings = nested(init.pop("config", {}) | init)
    arguments = {n: settings.pop(n) for n in inspect.signature(cls).parameters if n in settings}
    known = [*inspect.signature(cls.config_class).parameters, *dir(cls.config_class)]
    known += [*cls.config_class.attribute_map, *_LOADING_ARGUMENTS, "tie_word_embeddings"]
    with quiet(import_module("transformers")):
        if strangers := [name for name in settings if name not in known]:
            check_names(strangers, [*known, *dir(cls.config_class())], cls.config_class.__name__)
        model: Any = cls(cls.config_class(**settings), **arguments)
    head = model.get_output_embeddings() if settings.get("tie_word_embeddings") is False else None
    if head is not None and head.weight is model.get_input_embeddings().weight:
        # T5's config ties the head whatever it is told.
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    return model  # type: ignore[no-any-return]


def _variant(folder: Path) -> str | None:
    """`fp16` for a folder that has only `model.fp16.safetensors`."""
    variant = VARIANT.search(weights_file(folder).name)
    return variant[0].lstrip(".") if variant else None


def _class_and_config(transformers: Any, folder: Path, options: Options) -> tuple[Any, Any]:
    raw = config_in(folder)
    init = {name.removeprefix("config."): value for name, value in options.init.items()}
    architecture = next(iter(init.pop("architectures", None) or raw.get("architectures") or ()), "")
    stock = getattr(transformers, architecture, None)
    is_auto = architecture.startswith("AutoModel")
    if not (isinstance(stock, type) and (is_auto or hasattr(stock, "main_input_name"))):
        stock = None
    is_known = raw.get("model_type") in transformers.CONFIG_MAPPING if is_auto else stock
    remote = {} if is_known and not options.trust else raw.get("auto_map") or {}
    if (remote or _names_a_kernel(raw)) and not options.trust:
        found = ", ".join(map(str, remote.values())) or "a kernel from the Hub"
        raise Refused(
            f"{folder / CONFIG} asks to run its own code ({found}). If you trust it, add --trust."
        )
    loading = {name: init.pop(name) for name in _LOADING_ARGUMENTS if name in init}
    plain = {name: value for name, value in init.items() if "." not in name}
    config, unused = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=options.trust, return_unused_kwargs=True, **loading, **plain
    )
    assign_fields(config, {n: v for n, v in init.items() if n in unused or n not in plain})
    autos = [name for name in remote if name.startswith("AutoModel")]
    matching = [name for name in autos if str(remote[name]).endswith(f".{architecture}")]
    if autos and not is_auto:
        return getattr(transformers, (matching or autos)[0]), config
    if architecture and stock is None:
        raise InspectError(f"transformers {transformers.__version__} has no {architecture}.")
    return stock or transformers.AutoModel, config


def _names_a_kernel(config: Any) -> bool:
    """An implementation such as `org/repo` makes transformers download code and run it."""
    return isinstance(config, dict) and any(
        "/" in str(value) if "implementation" in key else _names_a_kernel(value)
        for key, value in config.items()
    )


def _dropped(model: Any) -> re.Pattern[str]:
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return re.compile("|".join([*patterns, *_STALE]))


def _ignored(model: nn.Module, stored: Inventory, unexpected: Collection[str]) -> tuple[str, ...]:
    """transformers renames and fuses some keys. Only those that it says it drops are unused."""
    held, dropped = model.state_dict(keep_vars=True).keys(), _dropped(model)
    base = f"{getattr(model, 'base_model_prefix', '')}."
    names = (e.name for e in stored.entries if not e.alias_of and dropped.search(e.name))
    absent = (n for n in names if held.isdisjoint((n, base + n, n.removeprefix(base))))
    return tuple(name for name in absent if name not in unexpected)
