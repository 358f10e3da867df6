//! The `event` names of the JSON log, and their fields.

use std::path::Path;

use crate::facts::{Facts, assert_kept, assert_kept_soon, binary, shape};
use crate::stack::{CONSUMERS, Stack};

/// Whether these are logged depends on timing.
const OCCASIONAL: [&str; 8] = [
    "assignment_lost",
    "breaker_closed",
    "breaker_opened",
    "broker_error",
    "client_error",
    "client_log",
    "librdkafka",
    "waiting",
];

#[test]
fn each_service_logs_its_events_with_their_fields() {
    let stack = Stack::embedded();
    let poison = r#"{"fail_first_attempts": 1, "poison": [{"partition": 0, "offset": 5}]}"#;
    stack.mock.json("PATCH /faults", poison);
    let producer = [("RECORD_COUNT", "8"), ("RECORDS_PER_SECOND", "100")];
    let mut services = vec![("producer", stack.start("producer", &producer))];
    services.extend(CONSUMERS.map(|name| {
        let own: &[_] = match name {
            "max-poll-internal-raising-consumer" => &[
                ("KAFKA_MAX_POLL_INTERVAL_MS", "3000"),
                ("DURATION_SLEEP_SERVICE_FAIL", "250"),
            ],
            "offsets-consumer" => &[("CRASH_AFTER_RECORDS", "2")],
            _ => &[("DURATION_SLEEP_SERVICE_FAIL", "10")],
        };
        let variables = [&[("KAFKA_COMMIT_INTERVAL_MS", "200")], own].concat();
        (name, stack.start(name, &variables))
    }));

    assert_kept_soon("events.txt", || {
        let logs = (services.iter().map(|(name, service)| (*name, service)))
            .chain([("mock-service", &stack.mock)]);
        let mut facts = Facts::new();
        for (name, service) in logs {
            for mut line in service.log() {
                let fields = line.as_object_mut().unwrap();
                let event = fields.remove("event").unwrap_or_default();
                for common in ["timestamp", "level", "message", "target"] {
                    facts.extend(fields.remove(common).map(|_| format!("{name}: {common}")));
                }
                if let Some(event) = event.as_str().filter(|event| !OCCASIONAL.contains(event)) {
                    facts.extend(shape(&format!("{name} {event}"), &line));
                }
            }
        }
        facts
    });
}

fn events_under(path: &Path) -> Vec<String> {
    if let Ok(entries) = path.read_dir() {
        return (entries.flat_map(|entry| events_under(&entry.unwrap().path()))).collect();
    }
    let source = std::fs::read_to_string(path).unwrap_or_default();
    (source.split("event = \"").skip(1))
        .map(|rest| rest.split('"').next().unwrap().to_owned())
        .collect()
}

/// Many events take a damaged disk or a truncated log to see, so this reads the source beside the
/// binary's `target` folder, or this checkout's.
#[test]
fn the_source_still_names_every_event() {
    let (binary, package) = (binary(), env!("CARGO_MANIFEST_DIR"));
    let checkout = (Path::new(&binary).ancestors())
        .chain(Path::new(package).ancestors())
        .find(|folder| folder.join("kafka-retry/src").is_dir())
        .unwrap();
    let mut facts = Facts::new();
    let folders = [checkout.read_dir(), checkout.join("lab").read_dir()];
    for entry in folders.into_iter().flatten().flatten().flatten() {
        let owner = match entry.file_name() == "kafka-retry" {
            true => "kafka-retry",
            false => "services",
        };
        let events = events_under(&entry.path().join("src"));
        facts.extend(events.iter().map(|event| format!("{owner} {event}")));
    }
    assert_kept("event-names.txt", &facts);
}
