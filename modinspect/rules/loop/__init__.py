"""The rules that only a watched training loop can check. Each is one file, listed below."""

FILES: tuple[str, ...] = ()
