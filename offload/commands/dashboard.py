"""Shows an answer as it streams: by itself, or above the live panel of `--dashboard`."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.constrain import Constrain
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from offload.answer import Usage
from offload.console import plain, stderr, stdout
from offload.pace import Pace
from offload.views.canvas import Canvas
from offload.views.headline import show_headline
from offload.views.layers import show_layers
from offload.views.live import LivePanel
from offload.views.memory import show_memory
from placement.plan import Plan

log = logging.getLogger("offload")

REFRESH_SECONDS = 0.25
Write = Callable[[str], None]


def show_loaded(plan: Plan) -> None:
    canvas = Canvas(stderr)
    for show in (show_headline, show_layers, show_memory):
        show(canvas, plan)
    stderr.print()


@contextmanager
def bare_answer(pace: Pace, _usage: Usage, echo: bool) -> Iterator[Write]:
    """Warns once of each alarm, as it is raised."""
    warned = pace.alarm

    def write(text: str) -> None:
        nonlocal warned
        if echo:
            _print(text)
        if pace.alarm and pace.alarm is not warned:
            warned = pace.alarm
            if echo and stdout.is_terminal and stderr.is_terminal:
                stderr.print()
            log.warning(warned)

    yield write
    if echo:
        _print("\n")


@contextmanager
def answer_with_panel(pace: Pace, usage: Usage, echo: bool) -> Iterator[Write]:
    """Where standard error cannot be redrawn, the panel comes once, after the answer."""
    canvas = Canvas(stderr)
    panel = Constrain(LivePanel(canvas, pace, usage), canvas.width)
    if not stderr.is_interactive:
        with bare_answer(pace, usage, echo) as write:
            yield write
        stderr.print(panel)
    elif echo and sys.stdout.isatty():
        with _Screen(panel) as screen:
            yield screen.pending.append
    else:
        with _Screen(panel):
            yield _print if echo else lambda _text: None
        if echo:
            _print("\n")


class _Screen:
    """Redraws from a thread of its own, so that a token costs only an append and a long prompt shows too.

    A line of the answer is drawn with the panel until it is complete, and then scrolls away above it.
    """

    def __init__(self, panel: Constrain):
        self.pending: deque[str] = deque()
        self._panel, self._unfinished = panel, ""
        self._live = Live(console=stderr, auto_refresh=False, redirect_stdout=False)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, daemon=True)

    def __enter__(self) -> "_Screen":
        self._live.start()
        self._thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._done.set()
        try:
            self._thread.join()
            self._draw()
        finally:
            self._live.stop()

    def _keep_drawing(self) -> None:
        while not self._done.wait(REFRESH_SECONDS):
            self._draw()

    def _draw(self) -> None:
        text = self._unfinished + plain("".join(self.pending.popleft() for _ in range(len(self.pending))))
        finished, newline, last = text.rpartition("\n")
        *wrapped, tail = Text(last).wrap(stderr, stderr.width)
        self._unfinished = tail.plain if wrapped else last
        if wrapped and last.endswith(" ") and not self._unfinished.endswith(" "):
            self._unfinished += " "
        lines = [Text(finished)] * bool(newline) + wrapped
        below = stderr.render_lines(Group(Text(self._unfinished), Text(), self._panel), pad=False)
        with stderr:  # one write, so that nothing flickers
            self._live.update(SegmentLines(below, new_lines=True), refresh=True)
            if lines:
                stderr.print(Group(*lines))


def _print(text: str) -> None:
    print(plain(text) if sys.stdout.isatty() else text, end="", flush=True)
