//! For each lesson, one change to try. `docker-compose.try.yml` has the same values.

use crate::Lesson;

#[derive(Debug)]
pub struct Experiment {
    pub title: &'static str,
    /// The service whose variables change.
    pub service: &'static str,
    pub variables: &'static [(&'static str, &'static str)],
    /// What the page shows afterwards, if all else is as shipped.
    pub expectation: &'static str,
}

impl Lesson {
    pub fn experiment(&self) -> Option<Experiment> {
        let own = |title, variables: &'static [_], expectation| Experiment {
            title,
            service: self.service,
            variables,
            expectation,
        };
        Some(match &*self.anchor() {
            "no-retry" => Experiment {
                service: "mock-service",
                ..own(
                    "a better service",
                    &[("PERCENT_OF_ERROR", "10")],
                    "One record in ten is still lost, and the lag is as low as before. Only a retry saves a record, as in the next lesson. The other cards get the better service too.",
                )
            },
            "limited" => own(
                "more retries",
                &[("KAFKA_NUMBER_RETRY", "30")],
                "The losses all but end. Then start an outage: 31 calls are over in a second, and every record is lost again.",
            ),
            "infinite" => own(
                "pause one partition",
                &[("PAUSE_SCOPE", "partition")],
                "Then poison the next record. Only its partition waits, and the others go on. Nothing is lost.",
            ),
            "poll-violation" => own(
                "fewer retries",
                &[("KAFKA_NUMBER_RETRY", "2")],
                "Three calls fit between two polls, so the evictions end. Every record is lost instead. The cure is to poll between the calls, as Infinite retries does.",
            ),
            "rebalance" => own(
                "guard the store",
                &[("REBALANCE_GUARD", "epoch")],
                "A new card appears, for rebalance-epoch-group. Add a second member as the lesson shows: the first drops its stale work, and does not crash.",
            ),
            "offsets" => own(
                "store after the call",
                &[
                    ("OFFSET_MODE", "store-after"),
                    ("CRASH_AFTER_RECORDS", "10"),
                ],
                "A new card appears, for offsets-store-after-group. It crashes after every ten records and loses none, where the mode auto loses the record in hand.",
            ),
            "retry-topics" => own(
                "two more retry topics",
                &[("RETRY_DELAYS_MS", "1000,2000,4000,8000,16000")],
                "About one record in six is dead-lettered, where it was one in three. Records wait longer, and none is lost.",
            ),
            "share" => own(
                "hold a failed record",
                &[("ON_FAILURE", "hold")],
                "No more records are lost, since calling again spends none of a record's five deliveries.",
            ),
            "resilient" => own(
                "give up after two retries",
                &[("KAFKA_NUMBER_RETRY", "2")],
                "Still nothing is lost. A record that it gives up is dead-lettered, and has its error and a command to replay it.",
            ),
            _ => return None,
        })
    }
}
