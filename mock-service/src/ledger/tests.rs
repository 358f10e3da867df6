use std::fs;

use super::*;

fn caller(group: &str, offset: i64) -> Caller {
    Caller {
        group: group.into(),
        named_group: true,
        topic: "t".into(),
        record: Some(RecordId::new(0, offset)),
        bad_key: None,
    }
}

fn call(ledger: &mut Ledger, group: &str, offset: i64) {
    let caller = caller(group, offset);
    let ticket = ledger.begin(&caller, 10).unwrap();
    ledger.finish(&caller, ticket, CallOutcome::Accepted, 10);
}

fn page(ledger: &Ledger, group: &str) -> LedgerPage {
    let query = LedgerQuery {
        group: group.into(),
        topic: "t".into(),
        after: 0,
    };
    LedgerPage {
        run: 0,
        downtimes_ms: vec![],
        ..ledger.page(query)
    }
}

#[test]
fn the_history_survives_a_kill_at_any_point_of_compaction_in_bounded_files() {
    let folder = tempfile::tempdir().unwrap();
    let open = |now_ms| Ledger::in_folder(folder.path(), 60, now_ms).unwrap();
    let mut ledger = open(1);
    (0..70).for_each(|offset| call(&mut ledger, "quiet", offset));
    let mut kills_while_carrying = 0;
    for offset in 0..4000 {
        call(&mut ledger, "busy", offset);
        if offset % 900 == 0
            || (ledger.carry.is_some() && offset % 50 == 0 && kills_while_carrying < 2)
        {
            kills_while_carrying += usize::from(ledger.carry.is_some());
            let before = [page(&ledger, "quiet"), page(&ledger, "busy")];
            drop(ledger);
            ledger = open(99);
            assert_eq!(
                [page(&ledger, "quiet"), page(&ledger, "busy")],
                before,
                "at {offset}"
            );
        }
    }
    assert!(kills_while_carrying > 0);
    assert_eq!(ledger.downtimes_ms[..2], [(10, 99), (99, 99)]);
    let files = fs::read_dir(folder.path()).unwrap();
    let lines: usize = files
        .map(|file| {
            fs::read_to_string(file.unwrap().path())
                .unwrap()
                .lines()
                .count()
        })
        .sum();
    assert!(lines < 2000, "{lines} lines");
}

#[test]
fn half_a_last_line_is_ignored_but_other_damage_starts_a_new_history() {
    for (damage, started_at_ms, records) in [("{\"book\":{\"gro", 1, 2), ("nonsense\n", 50, 1)] {
        let folder = tempfile::tempdir().unwrap();
        call(&mut Ledger::in_folder(folder.path(), 9, 1).unwrap(), "g", 0);
        let path = folder.path().join("ledger.jsonl");
        fs::write(&path, fs::read_to_string(&path).unwrap() + damage).unwrap();
        call(
            &mut Ledger::in_folder(folder.path(), 9, 50).unwrap(),
            "g",
            1,
        );
        let page = page(&Ledger::in_folder(folder.path(), 9, 60).unwrap(), "g");
        assert_eq!(
            (page.started_at_ms, page.records.len()),
            (started_at_ms, records)
        );
    }
}

#[test]
fn a_cleared_history_stays_cleared() {
    let folder = tempfile::tempdir().unwrap();
    let mut ledger = Ledger::in_folder(folder.path(), 9, 1).unwrap();
    call(&mut ledger, "g", 0);
    assert!(
        Ledger::in_folder(folder.path(), 9, 2)
            .unwrap_err()
            .to_string()
            .contains("another mock")
    );
    ledger.clear(20);
    ledger.close(30);
    let summary = Ledger::in_folder(folder.path(), 9, 40).unwrap().summary();
    assert_eq!((summary.started_at_ms, summary.groups), (20, vec![]));
}

#[test]
fn a_full_ledger_refuses_new_groups_only() {
    let mut ledger = Ledger::in_memory(9, 0);
    (0..MAX_GROUPS).for_each(|group| call(&mut ledger, &group.to_string(), 0));
    assert_eq!(
        ledger.begin(&caller("new", 0), 0).unwrap_err(),
        OverLimit::LedgerGroups
    );
    assert_eq!(ledger.begin(&caller("7", 0), 0).unwrap().attempt, 2);
}
