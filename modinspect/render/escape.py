"""Text from a model or a user, made unable to steer a terminal."""


def printable(text: str) -> str:
    """One line, with control and invisible characters spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]
