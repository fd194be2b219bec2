import io
import logging
import random
from types import SimpleNamespace

import pytest
from rich.console import Console

from offload.answer import Piece, Usage
from offload.commands import dashboard
from offload.pace import Pace
from offload.slowness import Stretch, describe_slowness
from placement.planner import best_plan
from placement.request import Request
from probes.pressure import Pressure, pressure_since, read_counters
from tests.support.specs import LLAMA3_8B, QWEN3_30B_A3B, make_gpu, make_hardware

SPLIT = best_plan(LLAMA3_8B, make_hardware(make_gpu(4)), Request(4096))


class Simulation:
    """A model whose steps take a chosen multiple of the predicted time, on a clock of its own."""

    def __init__(self, plan=SPLIT):
        self.plan, self.now, self.expert_hit_rate, self._seconds = (
            plan,
            0.0,
            None,
            {"cpu": 0.0, "cuda:0": 0.0},
        )
        self.pace = Pace(self, lambda: self.now)

    @property
    def device_seconds(self):
        return dict(self._seconds)

    def status(self):
        return SimpleNamespace(requests=())

    def answer(self, slowdowns, depth=100, device="cpu"):
        usage, token_seconds = Usage(depth, depth - 1), 1 / self.pace.predicted(1, depth).decode_tps

        class Answer:
            def __iter__(_):
                for slowdown in slowdowns:
                    self.now += slowdown * token_seconds
                    self._seconds[device] += slowdown * token_seconds
                    usage.new_tokens += 1
                    yield Piece("word ", 0)

        answer = Answer()
        answer.usage = usage
        return answer

    def alarms(self, slowdowns, reader_seconds=0, **options):
        raised = []
        for _ in self.pace.follow(self.answer(slowdowns, **options)):
            self.now += reader_seconds
            raised += [self.pace.alarm] * bool(self.pace.alarm and self.pace.alarm not in raised)
        return raised


@pytest.mark.parametrize(
    "slowdowns",
    [
        [10] * 5,
        [1] * 100 + [5000] + [1] * 100,
        [1] * 100 + [5000, 5000] + [1] * 100,
        [random.Random(token // 50).uniform(0.8, 2.5) for token in range(2000)],
    ],
    ids=["short", "one stall", "two stalls", "noisy"],
)
def test_no_alarm_without_lasting_slowness(slowdowns):
    assert Simulation().alarms(slowdowns) == []


def test_a_slow_reader_or_a_deep_context_is_no_alarm():
    assert Simulation().alarms([1] * 200, reader_seconds=5) == []
    assert Simulation().alarms([1] * 200, depth=200_000) == []


def test_lasting_slowness_raises_one_alarm_that_clears_when_it_ends():
    model = Simulation()
    (alarm,) = model.alarms([1] * 500 + [10] * 100, device="cuda:0")
    assert "cuda:0 lost most of the time" in alarm
    model.alarms([1] * 200)
    assert model.pace.alarm is None


def test_short_slow_answers_add_up():
    model = Simulation()
    assert any(model.alarms([10] * 3) for _ in range(10))


@pytest.mark.parametrize(
    ("pressure", "hit_rate", "cause"),
    [
        (Pressure(swapped_in_mbps=80, others_cores=3), None, "swapping, at 80 MB/s"),
        (Pressure(others_cores=3), None, "other programs keep 3.0 cores busy"),
        (Pressure(on_battery=True), None, "on battery"),
        (Pressure(clock_share=0.2), None, "throttled to 20%"),
        (Pressure(clock_share=0.9), 0.05, "expert cache hits 5%"),
        (Pressure(), None, "offload bench"),
    ],
)
def test_the_cause_follows_the_evidence(pressure, hit_rate, cause):
    plan = best_plan(QWEN3_30B_A3B, make_hardware(make_gpu(8)), Request(4096))
    slow = Stretch(10, {"cpu": 9.5, "cuda:0": 0.5}, {"cpu": 0.8, "cuda:0": 0.2})
    message = describe_slowness(plan, slow, pressure, hit_rate)
    assert message.startswith("the model runs at 10% of")
    assert cause in message


def test_pressure_is_a_rate_over_the_stretch():
    now = read_counters()
    pressure = pressure_since(
        now._replace(seconds=now.seconds - 1000, swapped_in_bytes=now.swapped_in_bytes - 10**11)
    )
    assert pressure.swapped_in_mbps == pytest.approx(100, rel=0.05)


def test_an_ordinary_run_warns_once(caplog, capsys):
    model = Simulation()
    answer = model.answer([10] * 100)
    with caplog.at_level(logging.WARNING), dashboard.bare_answer(model.pace, answer.usage, True) as write:
        for piece in model.pace.follow(answer):
            write(piece.text)
    assert ["Likely cause" in message for message in caplog.messages] == [True]
    assert capsys.readouterr().out == "word " * 100 + "\n"


def test_the_live_view_shows_the_whole_answer_as_text_and_the_figures(monkeypatch):
    console = Console(file=io.StringIO(), width=80, force_terminal=True, force_interactive=True, _environ={})
    monkeypatch.setattr(dashboard, "stderr", console)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    model = Simulation()
    answer = model.answer([10] * 100)
    with dashboard.answer_with_panel(model.pace, answer.usage, True) as write:
        write("[bold]\x1b]0;x\n")
        for piece in model.pace.follow(answer):
            write(piece.text)
        vars(answer.usage).update(decode_seconds=33, drafted_tokens=40, accepted_tokens=30)
    screen = console.file.getvalue()
    assert "\x1b]" not in screen
    assert screen.count("word") >= 100
    for phrase in ("[bold]\\x1b]0;x", "3.0 tok/s", "75% right", "99 reused", "cpu 100%", "SLOW"):
        assert phrase in screen
