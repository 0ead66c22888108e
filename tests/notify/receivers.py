"""A webhook, a stand-in for chats in the cloud, and a mail server, on loopback."""

import json
import socket
import ssl
import subprocess
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from tests.power.rigs import free_port, need

SECRET = "t0ken-of-the-receiver"
CLOUD_HOSTS = ("hooks.slack.com", "prod-1.westeurope.logic.azure.com", "a1.b2.environment.api.powerplatform.com")


class Webhook(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        """As a proxy that forwards nothing, and answers in the named host's place."""
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection.dup(), server_side=True) as tunnel:
            Webhook(tunnel, self.client_address, self.server)

    def do_POST(self):
        server, posted = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = server.status
        server.tries += 1
        server.answers.wait()
        if status == 200:
            server.posts.append(posted)
            server.targets.append(self.headers["Host"] + self.path)
            server.titles.append(posted.get("title", "").partition(": ")[2])
            server.bodies.append(posted.get("message") or posted.get("text"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"ok" if status == 200 else self.path.encode())  # as Slack does, and as error pages do

    def log_message(self, *_):
        pass


@contextmanager
def web_server(status=200):
    """It hangs while `answers` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.status, server.tries, server.answers = status, 0, Event()
        server.posts, server.targets, server.titles, server.bodies = [], [], [], []
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"json://{server.address}/{SECRET}?rto=300"
        server.answers.set()
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()


class Mailbox:
    def __init__(self, port):
        self.url = f"mailto://127.0.0.1:{port}?from=powerd@example.org&to=ops@example.org"
        self.mails, self.recipients, self.bodies = [], [], []

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(mail := message_from_bytes(envelope.content, policy=policy.default))
        self.recipients += envelope.rcpt_tos
        self.bodies.append(mail.get_body().get_content())
        return "250 OK"


@contextmanager
def mail_server():
    from aiosmtpd.controller import Controller

    mailbox = Mailbox(port := free_port(socket.SOCK_STREAM))
    server = Controller(mailbox, "127.0.0.1", port, ready_timeout=60, server_hostname="localhost")
    server.start()
    try:
        yield mailbox
    finally:
        server.stop()


@pytest.fixture
def web():
    with web_server() as server:
        yield server


@pytest.fixture
def cloud(web, tmp_path, monkeypatch):
    """Takes every HTTPS request of the programs that a test starts."""
    need("openssl")
    certificate, key = tmp_path / "cloud.pem", tmp_path / "cloud.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=cloud -addext"
    names = ",".join(f"DNS:{host}" for host in CLOUD_HOSTS)
    arguments = [*request.split(), f"subjectAltName={names}", "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    web.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    web.tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("https_proxy", f"http://{web.address}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return web
