//! The audit counts a record as dead-lettered whoever wrote the headers.

use mock_service::api::{RecordId, now_ms};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::rig::{Rig, test_broker};

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_springs_retry_topics_and_connect_name_their_records_too() {
    let rig = Rig::start(test_broker(), 1, &[]).await;
    rig.produce(1, 4, "value", now_ms());
    rig.create(&rig.dead_letter_topic).await;
    let spring = |prefix: &str, topic: &str, offset: i64| -> Vec<(String, Vec<u8>)> {
        let name = |name| format!("{prefix}original-{name}");
        vec![
            (name("topic"), topic.into()),
            (name("partition"), vec![0; 4]),
            (name("offset"), offset.to_be_bytes().into()),
        ]
    };
    let connect = [("topic", &*rig.topic), ("partition", "0"), ("offset", "2")];
    let two_hops = [
        spring("kafka_dlt-", &rig.topic, 1),
        spring("kafka_dlt-", "a-retry-topic", 3),
    ];
    let records = [
        spring("kafka_", &rig.topic, 0),
        two_hops.concat(),
        Vec::from(connect.map(|(name, it)| (format!("__connect.errors.{name}"), it.into()))),
    ];
    rig.send(records.iter().map(|headers| {
        let headers = headers.iter().map(|(key, value)| Header {
            key,
            value: Some(value),
        });
        let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
        BaseRecord::to(&rig.dead_letter_topic).headers(headers)
    }));
    rig.commit(&rig.topic, 1, 4);

    let verdict = rig.audit(&rig.auditor(true)).await.verdict;
    let [first, second, third, last] = [0, 1, 2, 3].map(|offset| RecordId::new(0, offset));
    assert_eq!(verdict.dead_lettered, [first, second, third].into());
    assert_eq!(verdict.lost, [last].into());
    rig.delete_topics().await;
}
