//! Routes, their JSON fields, and the metrics.

use crate::facts::{Facts, assert_kept, assert_kept_soon, shape};
use crate::stack::{Service, Stack};

const EVERY_FAULT: &str = r#"{"percent_of_error": "0%", "latency_ms": 1, "failure_latency_ms": 1,
    "outage_ms": "1h", "poison": [{"partition": 0, "offset": 7}], "poison_next": 1,
    "fail_first_attempts": 1, "percent_throttled": 0, "retry_after_seconds": 2,
    "percent_unanswered": 0}"#;
const HOLD: &str = r#"{"partitions": [1], "records": [{"partition": 0, "offset": 9}], "calls": 1}"#;

/// The status, and the shape of a JSON answer.
fn answer_to(service: &Service, request: &str, body: &str) -> Facts {
    let (status, answer) = service.ask(request, &[], body);
    let json = serde_json::from_str(&answer).unwrap_or_default();
    shape(&format!("{request} {status} $"), &json)
}

/// Each series as `name{labels}`, with the values of the labels that are not the user's own.
fn metrics(service: &Service) -> Facts {
    let (_, page) = service.ask("GET /metrics", &[], "");
    let mut facts = Facts::new();
    for line in page.lines() {
        if let Some(kind) = line.strip_prefix("# TYPE ") {
            facts.insert(kind.to_owned());
        } else if let Some((name, rest)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            let labels = rest.split_once('}').unwrap().0.split(',');
            let mut labels: Vec<&str> = labels
                .map(|label| match label.split_once('=').unwrap().0 {
                    "kind" | "outcome" | "verdict" => label,
                    name => name,
                })
                .collect();
            labels.sort_unstable();
            facts.insert(format!("{name}{{{}}}", labels.join(",")));
        }
    }
    facts
}

#[test]
fn the_mock_service_has_its_routes_and_fields() {
    let mock = Service::start("mock-service", &[("PERCENT_OF_ERROR", "0")]);
    let call = |key| {
        let headers = [("Idempotency-Key", key), ("X-Consumer-Group", "g")];
        mock.ask("POST /service", &headers, "value").0
    };
    assert_eq!((call("orders-0-0"), call("no key")), (200, 200));
    mock.json(
        "PATCH /faults",
        r#"{"poison": [{"partition": 0, "offset": 1}]}"#,
    );
    assert_eq!(call("orders-0-1"), 422);
    let requests = [
        ("GET /health", ""),
        ("GET /service", ""),
        ("GET /ledger", ""),
        ("GET /ledger/records?group=g&topic=orders&after=0", ""),
        ("PATCH /faults?group=g", EVERY_FAULT),
        ("PATCH /faults", r#"{"latency_ms": -1}"#),
        ("GET /faults", ""),
        ("DELETE /faults?group=g", ""),
        ("DELETE /faults", ""),
        ("POST /holds?group=g", HOLD),
        ("POST /holds", "{}"),
        ("DELETE /holds", ""),
        ("DELETE /ledger", ""),
    ];
    let facts = (requests.iter()).flat_map(|(request, body)| answer_to(&mock, request, body));
    assert_kept("mock-service.txt", &facts.collect());
}

fn assert_page_kept(name: &str, stack: &Stack) {
    let group = [
        ("KAFKA_GROUP_ID", &*stack.topic),
        ("KAFKA_GROUP_IDS", &stack.topic),
    ];
    let _producer = stack.start("producer", &[("RECORDS_PER_SECOND", "5")]);
    let _consumer = stack.start("no-retry-consumer", &group[..1]);
    let page = stack.start("lag-ui", &group[1..]);
    let requests = [
        ("GET /health", ""),
        ("GET /", ""),
        ("GET /docs/lessons.md", ""),
        ("GET /api/groups", ""),
        ("PATCH /api/faults", r#"{"latency_ms": 1}"#),
        ("DELETE /api/faults", ""),
    ];
    assert_kept_soon(name, || {
        (requests.iter())
            .flat_map(|(request, body)| answer_to(&page, request, body))
            .chain(metrics(&page))
            .collect()
    });
}

#[test]
fn the_page_has_its_routes_fields_and_metrics() {
    assert_page_kept("page.txt", &Stack::embedded());
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_page_has_the_fields_and_metrics_of_members() {
    assert_page_kept("page-on-kafka.txt", &Stack::on_real_kafka());
}

#[test]
fn the_library_has_its_metrics() {
    let stack = Stack::embedded();
    let consumer = stack.start("resilient-consumer", &[("METRICS_ADDR", "127.0.0.1:0")]);
    assert_kept_soon("library-metrics.txt", || metrics(&consumer));
}
