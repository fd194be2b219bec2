"""A view as a picture that needs nothing from the network."""

import io
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme

from offload.views.canvas import Canvas

COLUMNS = 100
_THEME = TerminalTheme((13, 17, 23), (230, 237, 243), [(128, 128, 128)] * 8)
# rich's own template loads a font from the web. Its fields are those of Console.export_svg.
_TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" width="{width}" height="{height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def save_svg(path: Path, title: str, draw: Callable[[Canvas], None]) -> None:
    console = Console(
        file=io.StringIO(),
        width=COLUMNS,
        height=COLUMNS,
        record=True,
        color_system="truecolor",
        no_color=False,
    )
    draw(Canvas(console))
    path.write_text(console.export_svg(title=title, theme=_THEME, code_format=_TEMPLATE), encoding="utf-8")
