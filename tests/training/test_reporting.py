import threading
from types import SimpleNamespace

import jax
import pytest

import capsjax
from capsjax import training
from capsjax._devices import make_mesh
from capsjax._runs import Checkpoints
from capsjax.training import _hardware, _monitor
from capsjax.training._writer import Writer
from tests.helpers import TINY
from tests.training.steps import configure


def test_the_rate_counts_finished_steps(monkeypatch, capsys):
    monkeypatch.setattr(_monitor, "time", SimpleNamespace(perf_counter=iter([5, 9]).__next__))
    with (monitor := _monitor.Monitor(show=True)).following(0, 9, 32):
        for step in range(1, 8):
            monitor.advance(step)
        monitor.finished(1)
        monitor.finished(3)
        monitor.report({"step": 3, "loss": 1.0})
    assert "16 examples/s  0:00:12 left" in capsys.readouterr().err


def describe(**settings):
    return _hardware.describe_hardware(configure(**settings)[1], make_mesh(jax.devices("cpu")[:1]))


def test_the_device_and_the_implementation_are_named():
    assert describe(preset="cnn")[0] == "Training on the CPU."
    assert "implementation jax" in describe(routing="self")[0]
    with capsjax.implementation("jax"):
        assert describe()[0] == "Training on the CPU, implementation jax."


def test_an_idle_card_is_pointed_out(monkeypatch, tmp_path):
    monkeypatch.setattr(_hardware, "_NVIDIA_CARDS", tmp_path)
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": None})
    assert len(describe(preset="cnn")) == 1
    (tmp_path / "0000:01:00.0").mkdir()
    assert "[cuda12]" in describe(preset="cnn")[1]


def test_steps_go_on_during_a_save_and_its_failure_stops_the_run(
    stripes_file, tmp_path, monkeypatch
):
    later, save, advance = threading.Event(), Checkpoints.save, _monitor.Monitor.advance

    def slow_save(self, state, figures):
        if state.step == 0:
            return save(self, state, figures)
        raise OSError("the disk is full" if later.wait(20) else "the loop waited")

    def note(self, step):
        advance(self, step)
        if step == 5:
            later.set()

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    monkeypatch.setattr(_monitor.Monitor, "advance", note)
    with pytest.raises(OSError, match="the disk is full"):
        training.train(stripes_file, tmp_path, progress=False, **TINY)
    assert training.load_run(tmp_path).step == 0


def test_nothing_is_written_after_a_failure():
    written, go = [], threading.Event()
    with Writer() as writer:
        writer.submit(lambda: go.wait() / 0)
        writer.submit(written.append, 1)
        go.set()
        with pytest.raises(ZeroDivisionError):
            writer.wait()
    assert not written
