//! What the program's own log and exit say, as evidence for a cause.

use std::io::{Read, Seek, SeekFrom};

use player::Recording;
use settings::printable;

/// The end of the log of the first member that crashed, or else of the first member.
fn tail(run: &Recording) -> String {
    let log = match run.timeline.iter().find_map(|entry| entry.member.as_ref()) {
        Some(member) => run.member_logs.get(member),
        None => run.member_logs.values().next(),
    };
    let mut tail = Vec::new();
    if let Some(mut log) = log.and_then(|log| std::fs::File::open(log).ok()) {
        // Fails for a short log, which is then read whole.
        _ = log.seek(SeekFrom::End(-8000));
        _ = log.read_to_end(&mut tail);
    }
    String::from_utf8_lossy(&tail).into_owned()
}

/// Whether it found a port taken, as a second instance does if the port is fixed.
pub(crate) fn port_was_taken(run: &Recording) -> bool {
    let tail = tail(run).to_lowercase();
    let says = |line: &str| {
        line.contains("already in use") && (line.contains("address") || line.contains("port"))
    };
    tail.lines().any(says)
}

/// How the first member that crashed has ended and when, and the last line of its log.
pub(crate) fn last_words(run: &Recording) -> String {
    let crash = run
        .timeline
        .windows(2)
        .find(|pair| pair[1].member.is_some());
    let exit = crash.map_or_else(String::new, |pair| {
        format!("It {} after the step \"{}\". ", pair[1].text, pair[0].text)
    });
    match tail(run).trim_end().lines().last() {
        Some(line) => format!("{exit}Its last line: {:.300}", printable(line)),
        None => format!("{exit}It printed nothing."),
    }
}
