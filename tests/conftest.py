import os
import shutil

# Before torch loads: parallel workers that each spin up several threads starve one another.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

import cafenet
from cafenet.cli.commands import run_command_line
from supernet.rules import RULES
from tests.support import TINY, Outcome, write_stripes


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="let the tests take a GPU")


def pytest_configure(config):
    # Many tests compare bit for bit, which only a CPU promises.
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@pytest.fixture(autouse=True)
def _same_start(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("data") / "stripes.npz")


@pytest.fixture(scope="session")
def finished(tmp_path_factory, stripes):
    """A finished run that tests only read."""
    out = tmp_path_factory.mktemp("runs") / "finished"
    cafenet.run(TINY, data=stripes, out=out, quiet=True)
    return out


@pytest.fixture
def run_copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def own_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run_command_line([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr("cafenet.methods.context._TIMING_SECONDS", 0.0)
