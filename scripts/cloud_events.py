"""For a test of the relay: writes an event to Kafka in both modes, and expects both over HTTP.

Takes a broker and a topic.
"""

import sys
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

from cloudevents.core.bindings import http, kafka
from cloudevents.core.v1.event import CloudEvent
from confluent_kafka import Producer

SENT = CloudEvent(
    {
        "specversion": "1.0",
        "id": "a,b+c",
        "source": "https://shop.example/orders",
        "type": "example.order.placed",
        "subject": 'Zoë pays "100%"',
        "time": datetime(2026, 3, 1, 14, tzinfo=timezone.utc),
        "datacontenttype": "application/json",
        "tenant": "eu",
    },
    {"order": 17},
)
received: list[object] = []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event = http.from_http_event(http.HTTPMessage(dict(self.headers), body))
        received.append((event.get_attributes(), event.get_data()))
        self.send_response_only(204)
        self.end_headers()


producer = Producer({"bootstrap.servers": sys.argv[1]})
for message in (kafka.to_binary_event(SENT), kafka.to_structured_event(SENT)):
    producer.produce(sys.argv[2], message.value, headers=list(message.headers.items()))
producer.flush()

server = HTTPServer(("127.0.0.1", 0), Handler)
print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
while len(received) < 2:
    server.handle_request()
assert received == [(SENT.get_attributes(), SENT.get_data())] * 2, received
