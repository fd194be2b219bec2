"""The figures of an answer under way, beside their predictions."""

import time

from rich.console import Group
from rich.text import Text

from offload.answer import Usage
from offload.console import plain
from offload.pace import Pace
from offload.slowness import ALARMING_SHARE
from offload.views.canvas import Canvas, bold, duration, faint, rate
from offload.views.speed import time_bar, time_shares
from placement.workload import Prediction

LABEL_CELLS, FIGURE_CELLS = 13, 14
DEPTH_STEP = 256  # tokens between fresh predictions


class LivePanel:
    """Made of plain lines, which cost less to draw than a table."""

    def __init__(self, canvas: Canvas, pace: Pace, usage: Usage):
        self._canvas, self._pace, self._usage = canvas, pace, usage
        self._start, self._before = time.perf_counter(), pace.model.device_seconds
        self._cells = max(canvas.width // 5, 4)
        self._prompt: Prediction | None = None
        self._decode: dict[int, Prediction] = {}

    def __rich__(self) -> Group:
        model, usage = self._pace.model, self._usage
        lines = [self._canvas.heading(plain(model.plan.spec.name))]
        held_tokens = usage.prompt_tokens + usage.new_tokens
        if usage.new_tokens:
            lines += self._speeds()
        else:
            held_tokens = sum(request.held_tokens for request in model.status().requests)
            waited = f"of {usage.prompt_tokens:,} tokens read in {time.perf_counter() - self._start:.0f} s"
            lines.append(self._line("prompt", f"{held_tokens:,}", held_tokens / usage.prompt_tokens, waited))
        context = model.plan.context
        reused = f"; {usage.cached_tokens:,} reused" * bool(usage.cached_tokens)
        note = f"of {context:,} tokens{reused}"
        lines.append(self._line("KV cache", f"{min(held_tokens, context):,}", held_tokens / context, note))
        if usage.drafted_tokens:
            share, note = usage.accepted_tokens / usage.drafted_tokens, f"of {usage.drafted_tokens:,} guesses"
            lines.append(self._line("draft", f"{share:.0%} right", share, note))
        if (hit_rate := model.expert_hit_rate) is not None and model.plan.predicted:
            note = f"{model.plan.predicted.expert_hit_rate:.0%} assumed"
            lines.append(self._line("expert cache", f"{hit_rate:.0%} hits", hit_rate, note))
        seconds = {name: total - self._before.get(name, 0) for name, total in model.device_seconds.items()}
        if sum(seconds.values()):
            bar, shares = time_bar(self._canvas, seconds, self._cells), time_shares(self._canvas, seconds)
            lines.append(self._line("time", duration(sum(seconds.values())), bar, shares))
        if alarm := self._pace.alarm:
            lines.append(
                Text.assemble((" SLOW ", "bold #ffffff on #da3633"), " ", alarm[0].upper(), alarm[1:])
            )
        return Group(*lines)

    def _speeds(self) -> list[Text]:
        usage = self._usage
        self._prompt = self._prompt or self._pace.predicted_prompt(usage)
        seconds = sum(self._prompt.prefill_seconds.values())
        figure, share = duration(usage.first_token_seconds), seconds / max(usage.first_token_seconds, 1e-9)
        lines = [self._against("first token", figure, share, duration(seconds))]
        if usage.decode_tps:
            step = usage.new_tokens // DEPTH_STEP
            if step not in self._decode:
                self._decode = {step: self._pace.predicted(step * DEPTH_STEP, usage.prompt_tokens)}
            tps = self._decode[step].decode_tps
            figure = f"{rate(usage.decode_tps)} tok/s"
            lines.append(self._against("decode", figure, usage.decode_tps / tps, f"{rate(tps)} tok/s"))
        return lines

    def _against(self, label: str, figure: str, share: float, predicted: str) -> Text:
        colour = "#3fb950" if share >= 0.8 else "#d29922" if share >= ALARMING_SHARE else "#f85149"
        note = Text.assemble((f"{share:4.0%}", colour), faint(f" of predicted ({predicted})"))
        return self._line(label, figure, share, note)

    def _line(self, label: str, figure: str, gauge: float | Text, note: Text | str) -> Text:
        return Text.assemble(
            faint(label.ljust(LABEL_CELLS)),
            bold(figure.rjust(FIGURE_CELLS - 2) + "  "),
            gauge if isinstance(gauge, Text) else self._canvas.gauge(gauge, self._cells),
            "  ",
            faint(note) if isinstance(note, str) else note,
            no_wrap=True,
            overflow="crop",
        )
