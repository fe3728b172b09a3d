"""Every error under /v1 has OpenAI's form, whichever layer finds it."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from support import raw_http
from support.serving import DIGITS, server

from asyncnnfw.serve import create_app

TOKEN = "Authorization: Bearer open"


def request(line, *headers, body=""):
    length = [f"Content-Length: {len(body)}"] * bool(body)
    return "\r\n".join([f"{line} HTTP/1.1", *headers, *length, "", body]).encode()


def check(status, body, expected):
    error = body["error"]
    assert status == expected and error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    assert isinstance(error["message"], str) and error["message"]


@pytest.fixture(scope="module")
def port():
    flags = "--max-body-bytes=1000", "--max-header-bytes=1000"
    with server(DIGITS, *flags, under=["env", "ASYNCNNFW_TOKEN=open"]) as (_, http):
        yield http.base_url.port


@pytest.mark.parametrize(
    ("status", "data"),
    [
        (400, request("POST /v1/chat/completions", TOKEN, body="{")),
        (400, request("POST /v1/embeddings", TOKEN, body="{")),
        (400, request("POST /v1/rerank", TOKEN, "Not a header")),
        (400, request("POST /v1/rerank", TOKEN, "Transfer-Encoding: chunked") + b"xyz\r\n"),
        (401, request("GET /v1/models")),
        (404, request("GET /v1", TOKEN)),
        (404, request("POST /v1/responses?a=b", TOKEN)),
        (404, request("GET /v1/models/absent", TOKEN)),
        (405, request("GET /v1/chat/completions", TOKEN)),
        (405, request("DELETE /v1/models/digits", TOKEN)),
        (413, request("POST /v1/completions", TOKEN, "Content-Length: 1001")),
        (415, request("POST /v1/embeddings", TOKEN, "Content-Encoding: br", body="{}")),
        (431, request("GET /v1/models", TOKEN, f"Long: {'a' * 2000}")),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_the_servers_errors(port, status, data):
    answer = raw_http.ask(port, data)
    check(answer.status, answer.json(), status)


def test_other_paths_keep_the_protocols_form(port):
    for path in "/v10", "/v2/models/absent", "/":
        assert isinstance(raw_http.ask(port, raw_http.get(path, TOKEN)).json()["error"], str)


def test_a_stalled_request():
    with server(DIGITS, "--read-timeout=1") as (_, http):
        data, answer = request("POST /v1/embeddings", "Content-Length: 5"), None
        while not answer:  # A connection that is slow to send its first byte is just closed.
            answer = raw_http.ask(http.base_url.port, data)
    check(answer.status, answer.json(), 408)


@pytest.mark.asyncio
async def test_an_app_that_is_mounted_in_another():
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/ai", create_app({}))]))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
        for path, status in ("/ai/v1/absent", 404), ("/ai/v1/embeddings", 405):
            answer = await http.get(path)
            check(answer.status_code, answer.json(), status)
        assert answer.headers["allow"] == "POST"
