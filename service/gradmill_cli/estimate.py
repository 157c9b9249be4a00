"""`gradmill estimate`."""

from gradmill_cli.documents import as_json, connect, read_request
from gradmill_protocol.requests import EstimateRequest


def estimate(file: str, url: str | None) -> None:
    request = read_request(file, EstimateRequest)
    with connect(url) as client:
        print(as_json(client.send("/v1/estimate", request)))
