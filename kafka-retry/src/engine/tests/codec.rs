use proptest::collection::vec;
use proptest::prelude::*;

use crate::engine::checkpoint::{Checkpoint, Horizon};

fn checkpoint(offset: i64, runs: impl IntoIterator<Item = (i64, i64)>) -> Checkpoint {
    let mut end = offset - 1;
    let finished = runs.into_iter().map(|(unfinished, finished)| {
        let start = end + unfinished;
        end = start + finished;
        start..end
    });
    let horizon = Horizon {
        leader_epoch: 3,
        timestamp: 1_750_000_000_000,
    };
    Checkpoint {
        offset,
        finished: finished.collect(),
        horizon,
    }
}

fn any_checkpoint() -> impl Strategy<Value = Checkpoint> {
    let run = || prop_oneof![1..4i64, 1..1000i64, 1..1i64 << 50];
    (0..1i64 << 60, vec((run(), run()), 1..100)).prop_map(|(offset, runs)| checkpoint(offset, runs))
}

/// Pins the stored format: one version of the library reads what another wrote.
#[test]
fn the_format_is_fixed() {
    let checkpoint = Checkpoint {
        finished: vec![101..105, 108..109],
        ..checkpoint(100, [])
    };
    // Runs of 1 (plus one), 4, 3 and 1 are 010 00100 011 1, padded to 0x44 0x70.
    let text = "kr1:100:3:1750000000000:RHA";
    assert_eq!(checkpoint.encode(4096).metadata, text);
    assert_eq!(Checkpoint::decode(100, text.as_bytes()), Some(checkpoint));
    assert_eq!(Checkpoint::at(100).encode(4096).metadata, "");
}

#[test]
fn what_is_not_exactly_the_format_is_refused() {
    let too_long_a_run = "kr1:100:3:1:AAAAAAAAAACAAAAAAAAAAEA";
    let texts = [
        "",
        "kr2:100:3:1:RHA",
        "kr1:101:3:1:RHA",
        "kr1:100:3:RHA",
        "kr1:100:3:1:RHA:",
        "kr1:100:x:1:RHA",
        "kr1:100:3:1:RHA=",
        "kr1:100:3:1:RHAA",
        "kr1:100:3:1:RHg",
        too_long_a_run,
    ];
    for text in texts {
        assert_eq!(Checkpoint::decode(100, text.as_bytes()), None, "{text}");
    }
}

#[test]
fn the_densest_pattern_over_16000_offsets_fits_the_brokers_default_limit() {
    let commit = checkpoint(1 << 40, [(2, 2); 4000]).encode(4096);
    assert!(!commit.truncated);
}

proptest! {
    #[test]
    fn what_is_written_is_read_back_with_its_own_offset_only(checkpoint in any_checkpoint()) {
        let commit = checkpoint.encode(1 << 20);
        prop_assert!(!commit.truncated);
        prop_assert_eq!(Checkpoint::decode(commit.offset + 1, commit.metadata.as_bytes()), None);
        prop_assert_eq!(Checkpoint::decode(commit.offset, commit.metadata.as_bytes()), Some(checkpoint));
    }

    #[test]
    fn a_limit_is_kept_by_leaving_out_the_last_ranges(checkpoint in any_checkpoint(), limit in 0..400usize) {
        let commit = checkpoint.encode(limit);
        prop_assert!(commit.metadata.len() <= limit);
        let kept = match commit.metadata.as_bytes() {
            b"" => Vec::new(),
            metadata => Checkpoint::decode(commit.offset, metadata).unwrap().finished,
        };
        prop_assert!(checkpoint.finished.starts_with(&kept));
        prop_assert_eq!(commit.truncated, kept.len() < checkpoint.finished.len());
    }

    #[test]
    fn arbitrary_bytes_are_refused(offset: i64, bytes: Vec<u8>) {
        prop_assert_eq!(Checkpoint::decode(offset, &bytes), None);
    }

    #[test]
    fn arbitrary_runs_are_refused_or_well_formed(offset in prop_oneof![Just(i64::MAX), any::<i64>()], runs in "(A{0,12}[A-Za-z0-9_-]{0,4}){0,4}") {
        let text = format!("kr1:{offset}:0:0:{runs}");
        if let Some(checkpoint) = Checkpoint::decode(offset, text.as_bytes()).filter(|_| !runs.is_empty()) {
            prop_assert!(checkpoint.finished[0].start >= offset);
            prop_assert!(checkpoint.finished.iter().all(|range| !range.is_empty()));
            prop_assert_eq!(checkpoint.encode(4096).metadata, text);
        }
    }
}
