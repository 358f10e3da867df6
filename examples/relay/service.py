"""A service behind the relay. It has no Kafka client: its status decides a record's fate."""

import argparse
import hmac
import random
import ssl
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

CLOSED_ACCOUNTS = {"user-13"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--token-file", type=Path, required=True, help="holds the callers' token")
parser.add_argument("--certificate", help="a PEM file with a key and its certificate, for HTTPS")
parser.add_argument("--client-ca", help="with HTTPS: callers need a certificate from this CA")
parser.add_argument("--fail-percent", type=float, default=0, help="of the calls, to show retries")
options = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps the relay's connections open

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(self.take(body))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def take(self, body: bytes) -> HTTPStatus:
        expected = b"Bearer " + options.token_file.read_bytes().strip()
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
            return HTTPStatus.UNAUTHORIZED  # the record waits until the token is right
        if random.uniform(0, 100) < options.fail_percent:
            return HTTPStatus.INTERNAL_SERVER_ERROR  # it comes again, before its key's next one
        key = unquote(self.headers["Kafka-Key"]) if "Kafka-Key" in self.headers else None
        value = None if "Kafka-Tombstone" in self.headers else body
        if key in CLOSED_ACCOUNTS:
            return HTTPStatus.UNPROCESSABLE_ENTITY  # it goes to the dead-letter topic

        # A record can come twice. Real work stores this with its effect, and skips one it has seen.
        record = self.headers["Idempotency-Key"]
        attempt = self.headers["Kafka-Attempt"]
        say(f"accepted {record} {key=} attempt={attempt} {value=}")
        return HTTPStatus.OK


class Server(ThreadingHTTPServer):
    request_queue_size = 1024  # each relay opens CONCURRENCY connections at once


def say(line: str) -> None:
    sys.stdout.write(line + "\n")  # in one piece, since many threads write
    sys.stdout.flush()


server = Server((options.host, options.port), Handler)
if options.certificate:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(options.certificate)
    if options.client_ca:
        context.load_verify_locations(options.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    server.socket = context.wrap_socket(server.socket, server_side=True)
say(f"listening on {options.host}:{server.server_port}")
server.serve_forever()
