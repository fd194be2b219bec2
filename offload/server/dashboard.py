"""The live view of `offload serve --dashboard`. It shows counts, never a prompt."""

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from offload.console import plain, stderr
from offload.server.service import Service
from placement.plan import PAGE_TOKENS
from runtime.scheduler import Status

_MOST_ROWS = 16
_STYLES = {"decode": "green", "prefill": "cyan", "waiting": "yellow", "paused": "dim"}


def live_dashboard(service: Service) -> Live:
    return Live(
        get_renderable=lambda: draw(service.name, service.model.status()),
        console=stderr,
        refresh_per_second=2,
        transient=True,
    )


def draw(name: str, status: Status) -> RenderableType:
    waiting = sum(request.state == "waiting" for request in status.requests)
    title = f"{plain(name)}: {len(status.requests) - waiting} running, {waiting} waiting"
    cache = Table.grid(padding=(0, 1))
    held = f"{status.held_pages * PAGE_TOKENS:,} of {status.pages * PAGE_TOKENS:,} tokens"
    cache.add_row(
        "KV", ProgressBar(status.pages, status.held_pages, 24), f"{held}, {status.preemptions:,} preemptions"
    )
    table = Table("state", box=None, pad_edge=False)
    for heading in ("prompt", "read", "new tokens"):
        table.add_column(heading, justify="right")
    for request in status.requests[:_MOST_ROWS]:
        read = min(request.held_tokens / request.prompt_tokens, 1)
        state = Text(request.state, _STYLES[request.state])
        table.add_row(state, f"{request.prompt_tokens:,}", f"{read:.0%}", f"{request.new_tokens:,}")
    more = len(status.requests) - _MOST_ROWS
    return Group(Text(title, "bold"), cache, table, *[f"and {more} more"] * (more > 0))
