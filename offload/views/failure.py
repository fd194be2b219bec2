"""Another engine's out-of-memory failure, explained."""

from rich.text import Text

from offload.console import format_bytes
from offload.oom_logs import Failure
from offload.oom_remedies import cause, remedies
from offload.views.canvas import Canvas, faint, rows
from offload.views.memory import FREE, INKS, SHORT

_LIKE = {"tensors": "weights", "unused cache": "scratch", "other programs, driver": "other programs"}


def show_failure(canvas: Canvas, failure: Failure) -> None:
    canvas.show(Text.assemble((" OUT OF MEMORY ", "bold #ffffff on #da3633"), "  ", cause(failure)))
    if failure.held:
        sizes = failure.held | {FREE: failure.free_bytes or 0, SHORT: failure.shortfall_bytes or 0}
        parts = [(INKS[_LIKE.get(label, label)], label, size) for label, size in sizes.items() if size > 0]
        bar = canvas.bar(((ink, size) for ink, _, size in parts), canvas.inner)
        figures = rows(((canvas.key(ink, label), format_bytes(size)) for ink, label, size in parts), "lr")
        canvas.section(f"{failure.device} at that moment", bar, figures)
    steps = ((faint(f"{number}."), remedy) for number, remedy in enumerate(remedies(failure), 1))
    canvas.section("What to try", rows(steps))
