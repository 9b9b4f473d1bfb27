"""What a model's values showed, for the rules in rules/behaviour to judge."""

from typing import Literal

from msgspec import Struct

# Each is the field of Behaviour that holds the answer.
BehaviourQuestion = Literal["loss_inputs"]


class Behaviour(Struct, frozen=True, kw_only=True):
    pass
