"""Tables whose cells are never cut short, so that a name can be copied or searched for."""

from collections.abc import Container, Sequence
from itertools import zip_longest

from .display import printable


def columns(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """`right` holds the numbers of the columns to align to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = ("  ".join((x.rjust if at in right else x.ljust)(widths[at]) for at, x in enumerate(row)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)
