import pytest

from tests.support.reports import Recording, refusing_address


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def recording(bench, state_dir):
    return Recording(bench, state_dir)


@pytest.fixture
def gpuvitals(state_dir, monkeypatch, capsys):
    """Runs a command on a machine with no exporter, and returns its status and both streams."""
    from gpuvitals.cli.main import main

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    with refusing_address() as address:
        monkeypatch.setenv("GPUVITALS_WEB_LISTEN_ADDRESS", address)
        monkeypatch.setenv("GPUVITALS_STATE_DIR", str(state_dir))
        yield run
