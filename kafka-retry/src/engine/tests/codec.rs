use proptest::collection::vec;
use proptest::prelude::*;

use crate::engine::checkpoint::{Anchor, Checkpoint, Horizon, KeyMark, hash_prefix};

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
        finished: finished.collect(),
        horizon,
        ..Checkpoint::at(offset)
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
    assert_eq!(checkpoint.text(), text);
    assert_eq!(Checkpoint::decode(100, text.as_bytes()), Some(checkpoint));
    assert_eq!(Checkpoint::at(100).text(), "");
}

fn with_marks(mut checkpoint: Checkpoint, offsets: impl IntoIterator<Item = i64>) -> Checkpoint {
    let anchors = [Anchor::Unfinished, Anchor::Passed, Anchor::Missing]
        .into_iter()
        .cycle();
    let marks = offsets
        .into_iter()
        .zip(anchors)
        .map(|(offset, anchor)| KeyMark {
            offset,
            anchor,
            hash: hash_prefix((offset as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15), 48),
        });
    checkpoint.marks = marks.collect();
    checkpoint
}

#[test]
fn the_format_with_marks_and_the_hash_of_a_key_are_fixed() {
    let hash = crate::Record::new("", 0, 0, Some(b"abc"), None)
        .entry()
        .key_hash;
    assert_eq!(hash, 0x78af_5f94_892f_0000, "48 bits of XXH3, no seed");
    let mut checkpoint = checkpoint(100, [(1, 9)]);
    checkpoint.marks = vec![KeyMark {
        offset: 100,
        anchor: Anchor::Unfinished,
        hash: hash_prefix(hash, 48),
    }];
    // The runs are 1 0001001. The mark is 1 1, then the hash's 48 bits.
    let text = "kr2:100:3:1750000000000:iQ:48:3ivX5SJLwA";
    assert_eq!(checkpoint.text(), text);
    assert_eq!(Checkpoint::decode(100, text.as_bytes()), Some(checkpoint));
}

#[test]
fn what_is_not_exactly_the_format_is_refused() {
    let too_long_a_run = "kr1:100:3:1:AAAAAAAAAACAAAAAAAAAAEA";
    let texts = [
        "",
        "kr2:100:3:1:RHA",
        "kr2:100:3:1:RHA:49:",
        "kr2:100:3:1:RHA:48:wA",
        "kr2:100:3:1:RHA:0:kA",
        "kr3:100:3:1:RHA",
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
    assert!(checkpoint(1 << 40, [(2, 2); 4000]).commit(4096).is_some());
}

proptest! {
    #[test]
    fn what_is_written_is_read_back_with_its_own_offset_only(checkpoint in any_checkpoint()) {
        let commit = checkpoint.commit(1 << 20).unwrap();
        prop_assert_eq!(Checkpoint::decode(commit.offset + 1, commit.metadata.as_bytes()), None);
        prop_assert_eq!(Checkpoint::decode(commit.offset, commit.metadata.as_bytes()), Some(checkpoint));
    }

    #[test]
    fn marks_are_read_back_or_cut_off_with_what_follows_them(checkpoint in any_checkpoint(), limit in 0..3000usize) {
        let checkpoint = with_marks(checkpoint.clone(), checkpoint.finished.iter().map(|range| range.start));
        prop_assert_eq!(Checkpoint::decode(checkpoint.offset, checkpoint.text().as_bytes()), Some(checkpoint.clone()));
        let (commit, _) = checkpoint.cut_to(limit);
        prop_assert!(commit.metadata.len() <= limit);
        if let Some(read) = Checkpoint::decode(commit.offset, commit.metadata.as_bytes()) {
            let expected = checkpoint.before(read.finished.last().unwrap().end);
            prop_assert_eq!((read.finished, read.marks), (expected.finished, expected.marks));
        }
    }

    #[test]
    fn a_limit_is_kept_by_leaving_out_the_last_ranges(checkpoint in any_checkpoint(), limit in 0..400usize) {
        let (commit, left_out) = checkpoint.cut_to(limit);
        prop_assert!(commit.metadata.len() <= limit);
        let kept = match commit.metadata.as_bytes() {
            b"" => Vec::new(),
            metadata => Checkpoint::decode(commit.offset, metadata).unwrap().finished,
        };
        prop_assert!(checkpoint.finished.starts_with(&kept));
        prop_assert_eq!(left_out as i64, checkpoint.finished[kept.len()..].iter().map(|it| it.end - it.start).sum::<i64>());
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
            prop_assert_eq!(checkpoint.text(), text);
        }
    }
}
