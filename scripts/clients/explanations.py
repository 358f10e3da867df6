"""Why each default program has its findings, as read from its own logs."""

from typing import NamedTuple


class Explanation(NamedTuple):
    trials: list[str]
    default: str
    cure: str


OUTAGES = ["outage", "quiet-outage"]
POISON = ["poison", "dead-letters-refused"]
KILLS = ["sigkill", "sigkill-in-retry"]
DEAD_LETTER = "Write it to a dead-letter topic, and wait for the acknowledgement."

LATEST = Explanation(["steady"], "`auto.offset.reset=latest`", "`earliest`")
EVICTED = Explanation(
    OUTAGES,
    "Retries between two polls outlast `max.poll.interval.ms`.",
    "Seek back to the record, and poll again.",
)
LARGE_POLLS = Explanation(
    ["slow"],
    "`max.poll.records=500`: the calls of one poll outlast `max.poll.interval.ms`.",
    "No more records than fit in it at their timeout.",
)
BLOCKED = Explanation(["poison"], "The loop retries it without end.", DEAD_LETTER)
LIBRDKAFKA = [
    LATEST,
    Explanation(
        KILLS,
        "`enable.auto.offset.store=true`: the commit passes the record in hand.",
        "`false`, and store the offset after the call.",
    ),
    EVICTED,
    Explanation(
        POISON,
        "Both of the above: the commit passes the record while it is retried without end.",
        DEAD_LETTER,
    ),
]

EXPLANATIONS = {
    "spring": [
        LATEST,
        LARGE_POLLS,
        Explanation(
            [*OUTAGES, "scale-in-outage", "throttle"],
            "`DefaultErrorHandler` makes ten calls, logs the record and commits past it.",
            "`FixedBackOff.UNLIMITED_ATTEMPTS`",
        ),
        Explanation(POISON, "The same.", "`DeadLetterPublishingRecoverer`"),
    ],
    "java": [
        LATEST,
        LARGE_POLLS,
        EVICTED,
        Explanation(POISON, "The same, and the loop retries it without end.", DEAD_LETTER),
    ],
    "python": LIBRDKAFKA,
    "aiokafka": [
        Explanation(["steady"], '`auto_offset_reset="latest"`', '`"earliest"`'),
        Explanation(
            KILLS,
            "`enable_auto_commit=True`: the commit passes the record in hand.",
            "`False`, and commit after the call.",
        ),
        *LIBRDKAFKA[2:],
    ],
    "rdkafka": LIBRDKAFKA,
    "kafkajs": [
        Explanation(["steady"], "`fromBeginning: false`", "`true`"),
        Explanation(
            ["flaky", "odd-records"],
            "A `TypeError` stops the consumer for good, and the process exits with 0. `fetch` throws one for a dropped connection, and so does a tombstone's null value.",
            "Catch errors in `eachMessage`.",
        ),
        Explanation(
            [*OUTAGES, "scale-in-outage", "throttle"],
            "`retry.retries: 5`: then it leaves the group, and starts again.",
            "Retry in `eachMessage`, with `heartbeat()` between attempts.",
        ),
        Explanation(POISON, "The same, and each start meets the record again.", DEAD_LETTER),
    ],
    "franz-go": [BLOCKED],
    "sarama": [
        Explanation(["steady"], "`Consumer.Offsets.Initial = OffsetNewest`", "`OffsetOldest`"),
        BLOCKED,
    ],
    "kafka-go": [
        Explanation(
            ["sigterm", *KILLS],
            "`ReadMessage` commits a record before it returns it.",
            "`FetchMessage`, and commit after the call, through the group's generation.",
        ),
        Explanation(POISON, "The same, and the loop retries it without end.", DEAD_LETTER),
    ],
}
