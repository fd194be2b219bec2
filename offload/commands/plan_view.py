"""A plan as a page: where the model is, what fills each device, how fast it will be, and why."""

from collections.abc import Sequence

from offload.views.canvas import Canvas, faint, rows
from offload.views.headline import show_headline
from offload.views.layers import LABEL_CELLS, show_layers
from offload.views.memory import show_memory
from offload.views.speed import show_speed
from offload.views.sweep import show_sweep
from placement.bottlenecks import find_bottlenecks
from placement.capacity import speeds
from placement.cost import CostModel
from placement.plan import Plan
from placement.sweeps import Point


def show_plan(
    canvas: Canvas, plan: Plan, costs: CostModel, axis: str | None = None, points: Sequence[Point] = ()
) -> None:
    """A sweep takes the place of the reasons."""
    show_headline(canvas, plan)
    show_layers(canvas, plan)
    show_memory(canvas, plan)
    if plan.fits:
        show_speed(canvas, speeds(plan), find_bottlenecks(plan, costs))
    if axis:
        show_sweep(canvas, axis, points)
    else:
        canvas.section(
            "Why", rows((faint(topic.ljust(LABEL_CELLS - 2)), text) for topic, text in plan.reasons)
        )
