//! The keys that an earlier owner marked.

use std::time::Duration;

use tokio::time::Instant;

use crate::block::Source;
use crate::engine::checkpoint::{Anchor, KeyMark};
use crate::engine::eviction::MAX_EVICTED;
use crate::engine::{Checkpoint, Engine, Work};
use crate::policy::Policy;

/// Its one partition has been read beyond the marks, which all lie at offset 0.
fn engine_with_marks(marks: usize, now: Instant) -> Engine {
    let mark = |hash: usize| KeyMark {
        offset: 0,
        anchor: Anchor::Missing,
        hash: hash as u64,
    };
    let mut engine = Engine::new(Policy::default(), 1);
    let id = engine.assign(Some(Checkpoint {
        marks: (0..marks).map(mark).collect(),
        ..Checkpoint::at(0)
    }));
    engine.advance(id, 10);
    engine.adopt_inherited(id, &Source::new("orders", 0), now);
    engine
}

#[test]
fn marks_that_share_an_offset_are_all_looked_for() {
    let began = Instant::now();
    let mut engine = engine_with_marks(3, began);
    assert_eq!(engine.jobs.len(), 3);
    for second in 0..10 {
        engine.start(began + Duration::from_secs(second), &mut Work::default());
    }
    engine.note_scanned(0, 0..10, began + Duration::from_secs(10));
    assert_eq!(engine.jobs.len(), 0);
}

#[test]
fn no_more_keys_get_a_job_than_records_may_be_evicted_and_none_is_forgotten() {
    let engine = engine_with_marks(MAX_EVICTED + 10, Instant::now());
    assert_eq!(engine.jobs.len(), MAX_EVICTED);
    assert_eq!(engine.keys_left_in_log(), MAX_EVICTED + 10);
}
