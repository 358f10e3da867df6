use rdkafka::mocking::MockCluster;

use super::*;

#[test]
fn texts_of_any_size_come_back_whole_and_what_is_not_there_is_gone() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("progress", 3, 1).unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", cluster.bootstrap_servers());
    let topic = ProgressTopic::new(config.set("group.id", "g"), &Login::default());
    let text = |size| String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(size));
    let texts = [1, 5000, 900_000, 2_000_000].map(text);
    let key = |text: &String| format!("g:{}", text.len());
    let writes = (texts.each_ref()).map(|it| topic.write("progress", key(it), it.clone()));
    let places = writes.map(|it| it.blocking_recv().unwrap().unwrap());
    for (place, text) in places.iter().zip(&texts) {
        let read = topic.read(place.clone(), key(text)).blocking_recv();
        assert!(read.unwrap().is_ok_and(|read| read == *text));
    }

    let (place, key) = (|| places[0].clone(), || key(&texts[0]));
    let reads = [
        topic.read(place(), "another".into()),
        topic.read(
            Place {
                offset: 99,
                ..place()
            },
            key(),
        ),
        topic.read(
            Place {
                partition: 3,
                ..place()
            },
            key(),
        ),
    ];
    for read in reads {
        assert!(matches!(read.blocking_recv(), Ok(Err(Unreadable::Gone(_)))));
    }

    cluster.broker_down(1).unwrap();
    let (read, write) = (
        topic.read(place(), key()),
        topic.write("progress", key(), text(1)),
    );
    assert!(matches!(
        read.blocking_recv(),
        Ok(Err(Unreadable::OutOfReach(_)))
    ));
    assert!(
        write
            .blocking_recv()
            .unwrap()
            .unwrap_err()
            .contains("is its leader up")
    );
}
