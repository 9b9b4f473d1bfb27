"""The rules that judge a model's values and behaviour. Each is one file, listed below."""

FILES: tuple[str, ...] = (
    "loss_input",
    "loss_broadcast",
    "zero_gradient",
    "future_leak",
    "padding_leak",
    "uninitialized_weight",
    "rounded_index",
    "aliased_copy",
    "frozen_norm_moves",
    "extreme_scale",
)
