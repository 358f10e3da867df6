"""What the lessons call and do not teach. It reads the variables of the Rust lessons.

retry-lab run no-retry-loses -- python examples/python/lessons/no_retry.py
"""

import http.client
import itertools
import json
import os
import signal
import threading
import time
import urllib.parse
from typing import Any

from confluent_kafka import Message, TopicPartition

TOPIC = os.environ["KAFKA_TOPIC"]
RETRIES = int(os.getenv("KAFKA_NUMBER_RETRY", "0"))
BACKOFF = int(os.getenv("RETRY_BACKOFF_MS", "0")) / 1000
BROKER: dict[str, Any] = {"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP_SERVERS"]}
PROPERTIES = BROKER | {
    "group.id": os.environ["KAFKA_GROUP_ID"],
    "client.id": os.getenv("KAFKA_CLIENT_ID", "lesson"),
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": os.environ["KAFKA_COMMIT_INTERVAL_MS"],
    "max.poll.interval.ms": os.environ["KAFKA_MAX_POLL_INTERVAL_MS"],
    "session.timeout.ms": os.environ["KAFKA_SESSION_TIMEOUT_MS"],
    "heartbeat.interval.ms": os.environ["KAFKA_HEARTBEAT_INTERVAL_MS"],
    # A resumed partition has to wait for the fetch that is under way for the others.
    "fetch.wait.max.ms": 50,
}

_SERVICE = urllib.parse.urlsplit(os.environ["KAFKA_EXTERNAL_SERVICE_URL"])
_calls = itertools.count()
_stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: _stopping.set())


def is_running() -> bool:
    return not _stopping.is_set()


def log(event: str, message: object) -> None:
    print(json.dumps({"level": "WARN", "event": event, "message": str(message)}), flush=True)


def place_of(record: Message) -> TopicPartition:
    return TopicPartition(TOPIC, record.partition() or 0, record.offset() or 0)


def call(record: Message) -> bool:
    """One call to the service. Returns whether it accepted the record."""
    return status_of_call(record) == 200


def status_of_call(record: Message) -> int:
    """One call to the service. Returns the status of its answer, or 0 if there was none."""
    place = place_of(record)
    headers = {"Idempotency-Key": f"{TOPIC}-{place.partition}-{place.offset}"}
    connection = http.client.HTTPConnection(_SERVICE.netloc, timeout=5)
    try:
        if str(next(_calls)) == os.getenv("CRASH_AFTER_RECORDS"):
            # The body never comes, so this call hangs for longer than the commit interval.
            connection.request("POST", _SERVICE.geturl(), None, headers | {"Content-Length": "1"})
            time.sleep(int(PROPERTIES["auto.commit.interval.ms"]) / 1000 + 1)
            os._exit(70)
        connection.request("POST", _SERVICE.geturl(), record.value(), headers)
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException):
        status = 0
    finally:
        connection.close()
    if status != 200:
        log("call_failed", f"call failed  partition={place.partition} offset={place.offset}")
        time.sleep(int(os.getenv("DURATION_SLEEP_SERVICE_FAIL", "0")) / 1000)
    return status
