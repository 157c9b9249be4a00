import pytest

from gradmill import Client


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("GRADMILL_URL", "GRADMILL_API_KEY", "GRADMILL_CALLBACK_SECRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def client(embedded):
    with Client(embedded.url, api_key="") as client:
        yield client
