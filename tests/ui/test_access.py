"""Who gets the pages, and where they may be served."""

import socket
import sys
from dataclasses import replace

import pytest
from starlette.testclient import TestClient

from auditor.certificates import self_signed
from cli.harness import in_process
from gradaudit_cli.errors import Failure
from gradaudit_cli.source import Source
from gradaudit_cli.ui.server import Settings, guarded_pages
from ui.browser import fetch_securely, pages


def test_off_loopback_a_page_needs_tls_and_the_reading_token(tmp_path):
    source, (cert, key) = Source(dir=tmp_path), self_signed(tmp_path)
    settings = Settings(listen="0.0.0.0:0", token="read", tls_cert=cert, tls_key=key)
    with pytest.raises(Failure, match="without GRADAUDIT_READ_TOKEN:"):
        guarded_pages(source, replace(settings, token=""))
    with pytest.raises(Failure, match="without TLS:"):
        guarded_pages(source, replace(settings, tls_cert=None, tls_key=None))
    client = TestClient(guarded_pages(source, settings))
    assert client.get("/", auth=("anyone", "read")).status_code == 200
    assert client.get("/", headers={"Authorization": "Bearer read"}).status_code == 200
    for path in ("/", "/static/style.css", "/absent"):
        assert client.get(path).status_code == 401
    for login in (("read", ""), ("anyone", "report")):
        assert client.get("/", auth=login).status_code == 401


def test_on_loopback_only_the_printed_token_or_the_configured_one_gets_in(tmp_path):
    def gate(**settings):
        return guarded_pages(Source(dir=tmp_path), Settings(listen="127.0.0.1:0", **settings))

    def client(gate, host="127.0.0.1:7071"):
        return TestClient(gate, f"http://{host}")

    plain, configured = gate(), gate(token="read")
    for each in (plain, configured):
        for address in ("/", "/?token=", "/?token=é", f"/?token={gate().own_token}"):
            refused = client(each).get(address)
            assert (refused.status_code, "set-cookie" in refused.headers) == (401, False)
        assert client(each).get("/static/live.js", auth=("", "")).status_code == 401
        owner = client(each)
        assert owner.get(f"/?token={each.own_token}").status_code == 200
        assert owner.get("/static/live.js").status_code == 200
    assert "the whole address" in client(plain).get("/").text
    assert client(configured).get("/", auth=("anyone", "read")).status_code == 200
    assert "read" not in client(configured).get("/?token=read").headers["set-cookie"]
    assert client(gate(insecure=True)).get("/").status_code == 200
    assert client(gate(insecure=True, token="read")).get("/").status_code == 401
    proxied = gate(ui_url="https://hub.invalid/user/ana/")
    cookie = client(proxied, "hub.invalid").get(f"/?token={proxied.own_token}").headers
    assert "Path=/user/ana;" in cookie["set-cookie"]


def test_with_a_certificate_it_serves_https(tmp_path):
    cert, key = self_signed(tmp_path)
    flags = ("--tls-cert", cert, "--tls-key", key)
    with pages(tmp_path, *flags, GRADAUDIT_READ_TOKEN="configured") as printed:
        assert printed.startswith("https://127.0.0.1:")
        assert "configured" not in printed
        assert "No runs yet" in fetch_securely(printed, cert)
        assert "need the reading token" in fetch_securely(printed.partition("?")[0], cert)


def test_on_loopback_it_answers_to_a_tunnel_and_its_proxy_and_changes_nothing(tmp_path):
    settings = Settings(listen="127.0.0.1:0", ui_url="https://hub.invalid/a/b/")
    gate = guarded_pages(Source(dir=tmp_path), settings)
    client = TestClient(gate, "http://localhost:9000")
    client.auth = ("", gate.own_token)
    for host in ("localhost:9000", "127.0.0.1:1", "[::1]:7071", "hub.invalid"):
        # A proxy may pass its prefix on, or strip it.
        for path in ("/", "/a/b/", "/a/b/static/live.js"):
            assert client.get(path, headers={"Host": host}).status_code == 200
    refused = client.get("/", headers={"Host": "other.invalid"})
    assert (refused.status_code, "--ui-url" in refused.text) == (403, True)
    assert client.post("/").status_code == 405


def test_a_port_that_is_taken_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = in_process(tmp_path, "ui", "--listen", f"127.0.0.1:{busy.getsockname()[1]}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "in use" in line) == (1, True)


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = in_process(tmp_path, "ui")
    assert (result.returncode, "pip install uvicorn" in result.stderr) == (1, True)
