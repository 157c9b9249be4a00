import json
import os
import subprocess

import pytest

from gradmill_cli.main import main


@pytest.fixture
def gradmill(capsys, monkeypatch):
    """Runs a command in this process, which is quicker. Keywords are settings."""
    for name in [name for name in os.environ if name.startswith("GRADMILL_")]:
        monkeypatch.delenv(name)
    # It would point the whole test process's logs at a capture that ends with this test.
    monkeypatch.setattr("gradmill_cli.environment.configure_logging", lambda settings: None)

    def run(*arguments, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"GRADMILL_{name.upper()}", str(value))
        status = main([str(word) for word in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    def save(content, name="request.json"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return save
