import json
import os
import sys
from pathlib import Path

import pytest
from support import Shop, skip_outside_ci

pytest_plugins = ["own_network"]

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure(config):
    config.addinivalue_line("markers", "real_backoff: wait between tries as the library does, and not for no time")


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    """No test may find a real key, profile, endpoint or proxy. pytest-socket refuses anything off loopback."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "TIERROUTE_", "AWS_", "GOOGLE_", "CLOUD_ML_")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Commands add their user's folder to it, and a later test's child processes would inherit that."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(scope="session")
def recorded():
    """Read a file of public recordings, which live beside the checkout. Without it, skip; in CI, fail."""

    def read(name):
        path = RECORDINGS / name
        if not path.exists():
            skip_outside_ci(f"the recordings are absent: {name}")
        text = path.read_text(encoding="utf-8")
        return [json.loads(line) for line in text.split("\n") if line] if path.suffix == ".jsonl" else text

    return read


@pytest.fixture(autouse=True)
def no_backoff(request, monkeypatch):
    if not request.node.get_closest_marker("real_backoff"):
        monkeypatch.setattr("tierroute.router.meter.retries.backoff.BACKOFF", lambda tries: 0)


@pytest.fixture
def shop():
    return Shop()
