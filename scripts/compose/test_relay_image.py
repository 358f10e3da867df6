"""The image of consumer-resilient/Dockerfile, in the demo's stack. `make test-relay-image` runs this."""

import unittest

from stack import Stack, inspect, run

PROJECT = "retriable-consumer-test"
IMAGE = "localhost/retriable-consumer:relay-test"
GROUP = "relay-image-group"


class RelayImageTest(unittest.TestCase):
    def test_it_delivers_with_no_command_no_root_and_no_disk(self):
        run(["docker", "build", "--file", "consumer-resilient/Dockerfile", "--tag", IMAGE, "."])
        stack = Stack(PROJECT, 28082)
        self.addCleanup(stack.close)
        stack.reset()
        stack.build()
        stack.compose("up", "--detach", "producer", "lag-ui")
        variables = [
            "KAFKA_BOOTSTRAP_SERVER=kafka:9092",
            f"KAFKA_GROUP_ID={GROUP}",
            "KAFKA_EXTERNAL_SERVICE_URL=http://mock-service:8090/service",
            # Only a build with TLS takes this.
            "KAFKA_SSL_CA_LOCATION=probe",
        ]
        options = ["--detach", "--read-only", "--cap-drop=ALL", f"--network={PROJECT}_default"]
        relay = run(
            ["docker", "run", *options, *(f"--env={it}" for it in variables), IMAGE]
        ).strip()
        self.addCleanup(run, ["docker", "rm", "--force", relay])

        row = stack.wait_for_group(GROUP, "deliveries", lambda row: (row["delivered"] or 0) >= 5)
        self.assertEqual(row["lost"], 0)
        self.assertEqual(run(["docker", "exec", relay, "id", "-u"]).strip(), "10001")
        probe = (
            "exec 3<>/dev/tcp/127.0.0.1/9090; printf 'GET /ready HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
        )
        self.assertIn("200 OK", run(["docker", "exec", relay, "bash", "-c", probe]))
        run(["docker", "stop", relay])
        self.assertEqual(inspect(relay)["State"]["ExitCode"], 0)
