"""The tables of the command line. Every cell is `Text`, so that no name is read as markup."""

from rich import box
from rich.table import Table
from rich.text import Text

from opspec_conformance._report.text import printable


def new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
