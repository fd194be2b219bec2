"""Bars, swatches and headings that read the same with or without colour and Unicode."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from offload.console import plain
from placement.plan import CPU

MOST_COLUMNS = 120  # longer lines are hard to follow
INDENT = 2
FAINT = "#8a8f98"


class Ink(NamedTuple):
    colour: str  # a middle tone, which shows on light and on dark backgrounds
    mark: str  # where colours are missing or too few to tell apart
    shade: str = ""  # in place of the mark where there is Unicode
    glyph: str = "▇"  # with colours; it leaves a gap between rows


_GPU_COLOURS = ("#3fb950", "#39c5cf", "#a5c63b", "#2f9e8f")
GAUGE = Ink("#4493f8", "#", "█")
NOTHING = Ink("#6e7681", ".", "·", "·")


def device_ink(device: str) -> Ink:
    if device == CPU:
        return Ink("#f0883e", "c", "░")
    index = device.rpartition(":")[2]
    number = int(index) if index.isdecimal() else 0
    return Ink(_GPU_COLOURS[number % len(_GPU_COLOURS)], str(number % 10), {0: "█", 1: "▒"}.get(number, ""))


class Canvas:
    def __init__(self, console: Console):
        self.console = console
        self.width = min(console.width, MOST_COLUMNS)
        self.inner = self.width - INDENT  # of a section's content
        self._unicode = not console.options.ascii_only
        self._colours = console.color_system in ("256", "truecolor") and not console.no_color

    def either(self, unicode: str, ascii_only: str) -> str:
        return unicode if self._unicode else ascii_only

    def paint(self, ink: Ink, cells: int = 1) -> Text:
        glyph = self.either(ink.glyph if self._colours else ink.shade or ink.mark, ink.mark)
        return Text.assemble((glyph * cells, ink.colour))

    def key(self, ink: Ink, label: str) -> Text:
        return Text.assemble(self.paint(ink), " ", label)

    def bar(self, amounts: Iterable[tuple[Ink, float]], cells: int) -> Text:
        """Stacked, and exactly `cells` wide."""
        shown = [(ink, amount) for ink, amount in amounts if amount > 0]
        total, reached, bar = sum(amount for _, amount in shown), 0.0, Text(no_wrap=True, overflow="crop")
        for ink, amount in shown:
            reached += amount
            bar += self.paint(ink, round(max(cells, 1) * reached / total) - len(bar))
        return bar

    def gauge(self, share: float, cells: int, ink: Ink = GAUGE) -> Text:
        share = min(max(share, 1 / max(cells, 1) if share else 0), 1)
        return self.bar([(ink, share), (NOTHING, 1 - share)], cells)

    def joined(self, items: Iterable[Text | str]) -> Text:
        texts = (Text(item) if isinstance(item, str) else item for item in items)
        return Text.assemble((self.either(" · ", " | "), FAINT)).join(texts)

    def heading(self, title: str) -> Text:
        rule = self.either("─", "-") * (self.width - len(title) - 1)
        return Text.assemble((title, "bold"), " ", (rule, "#6e7681"), no_wrap=True, overflow="crop")

    def show(self, renderable: RenderableType) -> None:
        self.console.print(renderable, width=self.width)

    def section(self, title: str, *content: RenderableType) -> None:
        self.console.print()
        self.show(self.heading(title))
        for part in content:
            self.show(Padding(part, (0, 0, 0, INDENT), expand=False))


def rows(lines: Iterable[Sequence[Text | str]], justify: str = "ll") -> Table:
    """`justify` has an l or an r for each column. Only the last column wraps. Strings are made plain."""
    table = Table.grid(padding=(0, 2))
    for index, side in enumerate(justify, 1):
        last = index == len(justify)
        table.add_column(
            justify="right" if side == "r" else "left", no_wrap=not last, overflow="fold" if last else "crop"
        )
    for line in lines:
        table.add_row(*(Text(plain(cell)) if isinstance(cell, str) else cell for cell in line))
    return table


def faint(text: str) -> Text:
    return Text.assemble((plain(text), FAINT))


def bold(text: str) -> Text:
    return Text.assemble((plain(text), "bold"))


def rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:,.1f} s"
