import io
import json

import pytest

from offload import cli
from tests.support.split_models import converse, dense
from tests.support.tiny_models import save_checkpoint
from tests.support.virtual_gpu import VirtualGpus


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    save_checkpoint(tmp_path)

    def run_command(*words):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
        status = cli.exit_status(["run", str(tmp_path), "Hello", "--max-tokens=8", "--temperature=0", *words])
        return status, *capsys.readouterr()

    return run_command


def test_in_a_pipe_the_answer_is_the_same_and_the_panel_follows_on_standard_error(run):
    status, out, err = run("--dashboard")
    assert (status, out) == run()[:2]
    for phrase in ("Placement", "first token", "of predicted", "KV cache", "cpu 100%"):
        assert phrase in err
    assert json.loads(run("--dashboard", "--json")[1])["text"] + "\n" == out


def test_a_refusal_names_a_fix_that_runs(run):
    status, _, err = run("--ram=100MB")
    assert status == 3
    assert run("--ram=100MB", *err.partition("It fits with ")[2].split()[:2])[0] == 0


@pytest.mark.split
def test_each_device_is_timed():
    with dense().load("cc0011", VirtualGpus()) as executor:
        before = dict(executor.device_seconds)
        converse(executor)
        assert [name for name in before if executor.device_seconds[name] > before[name]] == [
            "cpu",
            "cuda:0",
            "cuda:1",
        ]
