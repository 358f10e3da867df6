"""Charges an order through the payment API."""

import http.client
import json
import logging
import os
import urllib.error
import urllib.request
from dataclasses import dataclass

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
log = logging.getLogger("billing")

CONSUMER = {
    "bootstrap.servers": os.environ["BROKERS"],
    "group.id": os.environ["GROUP"],
    "max.poll.interval.ms": os.getenv("MAX_POLL_INTERVAL_MS", "300000"),
    "session.timeout.ms": os.getenv("SESSION_TIMEOUT_MS", "45000"),
}


class Rejected(Exception):
    """Trying again would end the same way."""


class Unavailable(Exception):
    def __init__(self, reason: object, retry_after: str = "") -> None:
        super().__init__(reason)
        self.wait = min(int(retry_after), 60) if retry_after.isdecimal() else 1


@dataclass
class Order:
    id: str
    cents: int


def parse(value: bytes | None) -> Order:
    try:
        fields = json.loads(value or b"")
        return Order(fields["id"], fields["cents"])
    except (ValueError, KeyError, TypeError) as error:
        raise Rejected(f"not an order: {error}") from error


def charge(order: Order) -> None:
    request = urllib.request.Request(
        os.environ["API"] + "/charges",
        json.dumps({"order": order.id, "cents": order.cents}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        urllib.request.urlopen(request, timeout=10).close()
    except urllib.error.HTTPError as error:
        if error.code in (400, 422):
            raise Rejected(error) from error
        raise Unavailable(error, error.headers.get("Retry-After", "")) from error
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(error) from error
