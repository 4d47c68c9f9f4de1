"""Tables for a terminal, and unwrapped lines for a pipe."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 400


def console() -> Console:
    # Without markup, a user's "[red]" or ":smile:" stays text.
    made = Console(markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def print_groups(rows: Iterable[Sequence[str]]) -> None:
    """Prints rows of group, label and text, naming each group once."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    last_group = None
    for group, label, text in rows:
        table.add_row("" if group == last_group else group, label, text)
        last_group = group
    output = console()
    with output.capture() as capture:
        output.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
