"""Puts the consumers of examples/ through `retry-lab check`, and prints the table of clients.

That table stands in docs/check-reference.md#clients.

Each program runs on the embedded broker and on Kafka: the one in TEST_BOOTSTRAP_SERVER if that is
set, else a new one. Each run's report and logs stay in target/clients. The table is made of Kafka's
latest result of every program and trial, so one can be run again alone. Exits with 1 if a careful
program has not passed, if a finding and the list of explanations disagree, or if the brokers do.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explanations import EXPLANATIONS

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.getenv("CARGO_TARGET_DIR", ROOT / "target")).resolve()
REPORTS = TARGET / "clients"
BROKERS = ["embedded", "kafka"]
# All but broker-restart: a broker that all programs share cannot be restarted.
TRIALS = ["steady", "flaky", "slow", "outage", "poison", "scale", "sigterm", "sigkill", "freeze"]
TRIALS += ["scale-in-outage", "sigkill-in-retry"]
TRIALS += ["throttle", "quiet-outage", "dead-letters-refused", "odd-records"]
# Many JVMs start at once.
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m", "-cp"]
SPRING = [
    *JAVA,
    "java/spring/target/classes:java/spring/target/dependency/*",
    "billing.Application",
]
PLAIN_JAVA = [*JAVA, "java/client/target/classes:java/client/target/dependency/*"]


@dataclass
class Client:
    title: str
    defaults: list[str]
    careful: list[str]


CLIENTS = {
    "spring": Client("Spring Kafka", SPRING, [*SPRING, "--spring.profiles.active=careful"]),
    "java": Client(
        "Java client", [*PLAIN_JAVA, "billing.Defaults"], [*PLAIN_JAVA, "billing.Careful"]
    ),
    "python": Client(
        "confluent-kafka-python",
        [sys.executable, "python/defaults.py"],
        [sys.executable, "python/careful.py"],
    ),
    "aiokafka": Client(
        "aiokafka",
        [sys.executable, "python/aiokafka_defaults.py"],
        [sys.executable, "python/aiokafka_careful.py"],
    ),
    "rdkafka": Client(
        "rdkafka", [f"{TARGET}/debug/billing-defaults"], [f"{TARGET}/debug/billing-careful"]
    ),
    "kafkajs": Client(
        "KafkaJS", ["node", "javascript/defaults.js"], ["node", "javascript/careful.js"]
    ),
    "franz-go": Client("franz-go", ["go/target/franz-go-defaults"], ["go/target/franz-go-careful"]),
    "sarama": Client("Sarama", ["go/target/sarama-defaults"], ["go/target/sarama-careful"]),
    "kafka-go": Client("kafka-go", ["go/target/kafka-go-defaults"], ["go/target/kafka-go-careful"]),
}
PROGRAMS = [f"{name}-{variant}" for name in CLIENTS for variant in ("defaults", "careful")]


def check(program: str, broker: str, trials: list[str]) -> None:
    name, variant = program.rsplit("-", 1)
    client, folder = CLIENTS[name], REPORTS / broker / program
    if trials == TRIALS:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    command = [f"{TARGET}/debug/retry-lab", "check", "--json", "--trial", ",".join(trials)]
    server = os.getenv("TEST_BOOTSTRAP_SERVER") if broker == "kafka" else None
    command += ["--bootstrap-server", server] if server else ["--broker", broker]
    command += ["--extra-time", "1m", "--jobs", "8", "--logs", str(folder)]
    command += ["--", *(client.careful if variant == "careful" else client.defaults)]
    with (folder / "report.json").open("a") as report, (folder / "progress").open("w") as progress:
        ended = subprocess.run(
            command, cwd=ROOT / "examples", stdout=report, stderr=progress, check=False
        )
    print(f"{program} on {broker}: exit code {ended.returncode}", file=sys.stderr)


def read(program: str, broker: str) -> dict[str, Any]:
    path = REPORTS / broker / program / "report.json"
    lines = path.read_text().splitlines() if path.exists() else []
    return {trial["trial"]: trial for trial in map(json.loads, lines) if trial["trial"] in TRIALS}


def describe(trial: dict[str, Any]) -> str:
    """Its findings, with those that fail it in bold."""
    names = {it["finding"]: False for it in trial["findings"]}
    names |= {it["finding"]: True for it in trial["findings"] if it["fails"]}
    return ", ".join(f"**{name}**" if fails else name for name, fails in names.items())


def verdict(trial: dict[str, Any]) -> str:
    """Without the warnings, which come and go with the timing."""
    failing = sorted({it["finding"] for it in trial["findings"] if it["fails"]})
    return ", ".join(failing) or ("inconclusive" if trial["result"] == "inconclusive" else "passed")


def compare_brokers(program: str) -> list[str]:
    """Returns where they disagree, or one has not run."""
    embedded, kafka = (read(program, broker) for broker in BROKERS)
    if not set(embedded) == set(kafka) == set(TRIALS):
        return [f"{program} has not run every trial on both brokers"]
    return [
        f"{program}: {it} gives {verdict(kafka[it])} on Kafka, but {verdict(embedded[it])} if embedded"
        for it in TRIALS
        if verdict(kafka[it]) != verdict(embedded[it])
    ]


def print_table() -> list[str]:
    """Returns what is wrong with it."""
    reports = {program: read(program, "kafka") for program in PROGRAMS}
    faults = [fault for program in PROGRAMS for fault in compare_brokers(program)]
    print("| client | trial: findings | because of | cure |\n|---|---|---|---|")
    for name, client in CLIENTS.items():
        defaults = reports[f"{name}-defaults"]
        unexplained = {it for it, trial in defaults.items() if not trial["passed"]}
        for explanation in EXPLANATIONS[name]:
            seen = [it for it in explanation.trials if defaults.get(it, {}).get("findings")]
            unexplained -= set(seen)
            if not seen:
                faults.append(f"{name}: nothing was found in {explanation.trials}")
            cell = "<br>".join(f"`{it}`: {describe(defaults[it])}" for it in seen)
            print(f"| {client.title} | {cell} | {explanation.default} | {explanation.cure} |")
        faults += [f"{name}: {it} failed, and has no explanation" for it in sorted(unexplained)]
        for it, trial in reports[f"{name}-careful"].items():
            if trial["result"] in ("failed", "inconclusive"):
                faults.append(f"{name}-careful: {it} {trial['result']}: {describe(trial)}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=PROGRAMS, default=PROGRAMS, help="run only these, or none"
    )
    parser.add_argument(
        "--trials", nargs="+", choices=TRIALS, default=TRIALS, help="run only these"
    )
    parser.add_argument(
        "--brokers", nargs="+", choices=BROKERS, default=BROKERS, help="run only on these"
    )
    parser.add_argument("--jobs", type=int, default=4, help="programs at once")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = itertools.product(arguments.only, arguments.brokers)
        list(pool.map(lambda run: check(run[0], run[1], arguments.trials), runs))
    faults = print_table()
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
