"""Follows docs/lessons.md under Compose. `make test-compose` runs this."""

import html
import json
import re
import tempfile
import time
import unittest

from stack import (
    COMPOSE,
    GROUPS,
    INFINITE,
    LIMITED,
    NO_RETRY,
    OFFSETS,
    POLL_VIOLATION,
    PROFILES,
    REBALANCE,
    RESILIENT,
    RETRY_TOPICS,
    ROOT,
    SHARE,
    Stack,
    inspect,
    request,
    run,
    wait_for,
)

PROJECT = "retriable-consumer-test"
PORT = 28082


def places(events):
    return [(event["partition"], event["offset"]) for event in events]


class FileTest(unittest.TestCase):
    """What Compose makes of the file. It needs no engine."""

    def services(self, **shell):
        """Each service's lines of YAML."""
        text = run([*COMPOSE, *PROFILES, "config"], shell)
        block = re.split(r"^\S", text.split("services:\n")[1], flags=re.MULTILINE)[0]
        parts = re.split(r"^  (\S+):\n", block, flags=re.MULTILINE)[1:]
        return dict(zip(parts[::2], parts[1::2], strict=True))

    def test_one_service_builds_the_image_of_all_with_the_tls_argument(self):
        services = self.services(BUILD_TLS="true")
        del services["kafka"]
        builder = services.pop("mock-service")
        self.assertRegex(builder, r"tls: .true.")
        self.assertIn(REBALANCE, services)
        for name, lines in services.items():
            self.assertNotIn("build:", lines, name)
            self.assertIn(re.findall(r"image: \S+", builder)[0], lines, name)
            self.assertIn("      mock-service:\n", lines, name)

    def test_every_image_names_its_registry_as_podman_needs(self):
        text = "".join(self.services().values()) + (ROOT / "Dockerfile").read_text()
        for image in re.findall(r"^(?: +image:|FROM) (\S+)", text, flags=re.MULTILINE):
            self.assertRegex(image, r"^(docker\.io|localhost)/")


class StackTest(unittest.TestCase):
    """The default stack, at the pace of docker-compose.talk.yml."""

    @classmethod
    def setUpClass(cls):
        cls.stack = Stack(PROJECT, PORT, ("docker-compose.talk.yml",))
        cls.addClassCleanup(cls.stack.close)
        cls.stack.reset()
        cls.stack.build()
        started = time.monotonic()
        cls.stack.compose("up", "--detach")
        cls.stack.wait_for_events(NO_RETRY, "assigned")
        print(f"a lesson had its partitions {time.monotonic() - started:.0f} s after `up`")

    def test_consumers_that_give_up_lose_the_records_that_they_say(self):
        for service in (NO_RETRY, LIMITED):
            self.stack.wait_for_events(service, "delivered")
            row = self.stack.wait_for_group(GROUPS[service], "a loss", lambda row: row["lost"])
            self.assertLessEqual(row["lost"], len(self.stack.events(service, "lost")))

    def test_consumers_that_never_give_up_keep_up_and_lose_nothing(self):
        """At 75% failures. The backoffs set the pace, and leave twice the producer's rate."""
        self.stack.wait_for_events(INFINITE, "call_failed")
        for service in (INFINITE, RESILIENT):
            row = self.stack.wait_for_group(
                GROUPS[service],
                "30 deliveries and little lag",
                lambda row: (row["delivered"] or 0) >= 30 and row["lag"] <= 5,
            )
            self.assertEqual((row["lost"], row["unknown"]), (0, 0))

    def test_the_eviction_loop_goes_round_while_its_lag_grows(self):
        for event in ("evicted", "commit_refused"):
            self.stack.wait_for_events(POLL_VIOLATION, event, 2)
        self.stack.wait_for_events(POLL_VIOLATION, "same_record")

        group = GROUPS[POLL_VIOLATION]
        before = self.stack.wait_for_group(group, "lag", lambda row: row["lag"])
        after = self.stack.wait_for_group(group, "more lag", lambda row: row["lag"] > before["lag"])
        self.assertEqual((after["status"], after["lost"]), ("never-committed", 0))
        self.assertIn(group, request(self.stack.page))
        metrics = request(f"{self.stack.page}/metrics")
        self.assertIn(f'kafka_consumergroup_lag_sum{{consumergroup="{group}"', metrics)

    def test_try_this_turns_the_eviction_loop_into_losses_and_starting_over_undoes_it(self):
        group = GROUPS[POLL_VIOLATION]
        self.stack.wait_for_group(group, "an eviction", lambda row: row["evictions"])
        self.addCleanup(self.stack.compose, "up", "--detach")  # for its JSON logs
        self.follow_the_page("Try this: fewer retries")
        row = self.stack.wait_for_group(group, "a loss", lambda row: row["lost"])
        self.assertEqual((row["unknown"], row["eviction_loop"]), (0, False))

        self.follow_the_page("Start over")
        row = self.stack.wait_for_group(group, "a call", lambda row: row["poll_budget"])
        self.assertEqual((row["poll_budget"]["calls"], row["lost"]), (21, 0))

    def follow_the_page(self, heading):
        after = request(self.stack.page).split(heading)[1]
        command = html.unescape(re.findall(r'class="command">([^<]*)', after)[0])
        run(["sh", "-c", command])

    def test_a_scaled_consumer_shares_its_partitions(self):
        group = GROUPS[INFINITE]
        self.stack.compose("up", "--detach", "--scale", f"{INFINITE}=2")
        self.stack.wait_for_group(group, "two members", lambda row: len(row["members"]) == 2)
        self.stack.compose("up", "--detach", "--scale", f"{INFINITE}=1")
        self.stack.wait_for_group(group, "one member", lambda row: len(row["members"]) == 1)

    def test_the_build_context_has_no_secrets(self):
        with tempfile.NamedTemporaryFile("w") as dockerfile:
            dockerfile.write(
                "FROM docker.io/library/debian:bookworm-slim\n"
                "COPY examples/relay /relay\n"
                "RUN test -f /relay/service.py && test ! -e /relay/secrets\n"
            )
            dockerfile.flush()
            image = f"localhost/retriable-consumer:context-{time.time_ns()}"
            run(["docker", "build", "--tag", image, "--file", dockerfile.name, "."])
        run(["docker", "image", "rm", image])

    def test_services_run_without_root_and_publish_on_loopback_only(self):
        for container in self.stack.containers():
            self.assertNotEqual(run(["docker", "exec", container, "id", "-u"]).strip(), "0")
            for bindings in (inspect(container)["HostConfig"]["PortBindings"] or {}).values():
                self.assertEqual({binding["HostIp"] for binding in bindings}, {"127.0.0.1"})


class RecipeTest(unittest.TestCase):
    """The recipes of the profiles, with the shipped values."""

    @classmethod
    def setUpClass(cls):
        cls.stack = Stack(PROJECT, PORT)
        cls.addClassCleanup(cls.stack.close)
        cls.stack.reset()
        cls.stack.build()

    def up(self, profile, service, *options, **shell):
        self.stack.shell.update(shell)
        self.stack.compose("--profile", profile, "up", "--detach", *options, service)
        self.addCleanup(self.stack.compose, *PROFILES, "rm", "--stop", "--force", service)

    def scale_in_the_middle_of_a_batch(self, guard):
        self.up("rebalance", REBALANCE, REBALANCE_GUARD=guard)
        self.stack.wait_for_events(REBALANCE, "batch_started", 2)
        (first,) = self.stack.containers(REBALANCE)
        self.up("rebalance", REBALANCE, "--scale", f"{REBALANCE}=2")
        return first

    def test_rebalance_crashes_the_first_member_when_scaled(self):
        first = self.scale_in_the_middle_of_a_batch("none")
        fatal = self.stack.wait_for_events(REBALANCE, "fatal")[0]
        self.assertIn("Local: Erroneous state", fatal["message"])
        wait_for("the exit", lambda: not inspect(first)["State"]["Running"])
        self.assertEqual(inspect(first)["State"]["ExitCode"], 1)

    def test_rebalance_with_the_epoch_guard_survives(self):
        self.scale_in_the_middle_of_a_batch("epoch")
        self.stack.wait_for_events(REBALANCE, "stale_work_dropped")
        done = len(self.stack.events(REBALANCE, "batch_done"))
        self.stack.wait_for_events(REBALANCE, "batch_done", done + 2)
        states = [inspect(member)["State"]["Status"] for member in self.stack.containers(REBALANCE)]
        self.assertEqual(states, ["running", "running"])

    def crash_and_resume(self, mode):
        """The offset of the record in hand at the crash, and where its partition starts again."""
        self.up("offsets", OFFSETS, OFFSET_MODE=mode, CRASH_AFTER_RECORDS="10")
        ((partition, offset),) = places(self.stack.wait_for_events(OFFSETS, "crash")[:1])

        def start_after_the_crash():
            events = self.stack.events(OFFSETS)
            events = events[[event.get("event") for event in events].index("crash") :]
            for event in events:
                if event.get("event") == "assigned":
                    starts = event["starts_at"].strip("[]").split(", ")
                    return dict(zip(json.loads(event["partitions"]), starts, strict=True))
            return None

        start = wait_for("the restart", start_after_the_crash)[partition]
        return offset, 0 if start == "earliest" else int(start)

    def test_offsets_auto_skips_the_record_in_hand(self):
        in_hand, resumed_at = self.crash_and_resume("auto")
        self.assertEqual(resumed_at, in_hand + 1)

    def test_offsets_store_after_reads_it_again(self):
        in_hand, resumed_at = self.crash_and_resume("store-after")
        self.assertEqual(resumed_at, in_hand)

    def test_offsets_files_outlive_their_container(self):
        self.up("offsets", OFFSETS, OFFSET_MODE="file", CRASH_AFTER_RECORDS="")
        self.stack.wait_for_events(OFFSETS, "delivered", 5)
        self.stack.compose(*PROFILES, "stop", OFFSETS)
        before = set(places(self.stack.events(OFFSETS, "delivered")))

        self.up("offsets", OFFSETS, "--no-deps", "--force-recreate")
        after = set(places(self.stack.wait_for_events(OFFSETS, "delivered", 3)))
        self.assertEqual(before & after, set())

    def test_retry_topics_lose_nothing_and_a_share_group_drops_records(self):
        self.up("retry-topics", RETRY_TOPICS)
        self.up("share", SHARE, "lag-ui")
        row = self.stack.wait_for_group(
            "retry-topics-group", "a dead letter", lambda row: row["dead_lettered"]
        )
        self.assertEqual((row["lost"], row["unknown"]), (0, 0))
        row = self.stack.wait_for_group("share-group", "a loss", lambda row: row["lost"])
        last_deliveries = [it for it in self.stack.events(SHARE, "released") if it["delivery"] == 5]
        self.assertLessEqual(row["lost"], len(last_deliveries))
        self.assertTrue(row["share_group"])

    def test_the_lab_runs_a_scenario(self):
        report = self.stack.compose("run", "--rm", "-T", "lab", "run", "poll-violation")
        self.assertIn("evict", report)
