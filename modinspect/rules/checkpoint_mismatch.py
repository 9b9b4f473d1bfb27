from collections.abc import Iterator

from msgspec.structs import replace

from modinspect.compare.mismatch import explain
from modinspect.rules.facts import NOT_LOADED, Facts, lacks_values
from modinspect.rules.rule import CannotCheck, Fault, NotAsked, Unchecked, rule


@rule("error", yields_to=("broken-tie", "empty-weight"))
def checkpoint_mismatch(facts: Facts) -> Iterator[Fault | Unchecked]:
    """Weights that do not fit the model that they are for.

    Keys are missing, unexpected or of another shape, or the file holds two different values for
    one tied tensor. With `strict=False` such a file loads without a word, and leaves layers at
    their random first values. Where a prefix seems to have been renamed, the finding says so.

    Rename the keys, or build the model as it was built for training.

    The model is the one that `--model` names, or that the `config.json` of a Hugging Face folder
    describes; there, spare keys alone are a note, since published checkpoints often keep a head
    from pretraining. A missing key that is an alias of a loaded one is fine.
    """
    if facts.mismatch is None:
        if facts.not_built and (facts.against or facts.inventory.format == "huggingface"):
            raise CannotCheck(facts.not_built)
        if facts.stored is None and facts.inventory.format == "huggingface":
            raise CannotCheck(NOT_LOADED)
        raise NotAsked("there is no --model to compare the weights with")
    fit = replace(facts.mismatch, stripped=(), conflicts=())
    broken = (*fit.missing, *(name for name, _, _ in fit.misshapen))
    if broken or fit.unexpected:
        yield Fault(
            subjects=broken + fit.unexpected,
            message="\n".join(explain(fit)),
            fix="Rename the keys before load_state_dict."
            if fit.renames
            else "Build the model as it was built for training: check --model, --init and --key.",
            severity=None if broken or facts.against else "note",
        )
    if facts.report.shared and lacks_values(facts.inventory.entries):
        yield Unchecked(f"{NOT_LOADED}, so the values of tied names were not compared")
    for names in facts.mismatch.conflicts:
        yield Fault(
            subjects=names,
            message="These are one tensor in the model, and the file holds different values for "
            "them. Loading silently keeps the last.",
            fix="The weights were trained untied: untie the model, or drop one key on purpose.",
            joint=True,
        )
