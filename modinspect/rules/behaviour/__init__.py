"""The rules that judge a model's values and behaviour. Each is one file, listed below."""

FILES: tuple[str, ...] = ()
