//! The faults that the variables ask for: those at the start, and after a reset.

use std::collections::BTreeMap;

use common::settings::{BadSetting, Count, Env, Millis, Percent};
use serde::Deserialize;

use crate::api::Faults;
use crate::faults::FaultBoard;
use common::settings::Names;

#[derive(Deserialize)]
struct Variables {
    percent_of_error: Percent,
    latency_ms: Millis,
    failure_latency_ms: Option<Millis>,
    calls_per_second: Option<Count<0, { u32::MAX as u64 }>>,
    failing_groups: Option<Names>,
    /// Each is `NAME`, or `NAME=LATENCY`.
    reliable_groups: Option<Names>,
}

pub(crate) fn faults(env: &Env) -> Result<FaultBoard, BadSetting> {
    let variables: Variables = env.read()?;
    let millis = |Millis(duration): Millis| duration.as_millis() as u64;
    let mut groups: BTreeMap<String, Faults> = BTreeMap::new();
    for item in variables.reliable_groups.unwrap_or_default().0 {
        let (name, latency) = item.split_once('=').unzip();
        let latency = (latency.map(str::parse).transpose())
            .map_err(|why| env.refuse("RELIABLE_GROUPS", format!("in {item}: {why}")))?;
        let own = Faults {
            percent_of_error: Some(0.0),
            latency_ms: latency.map(millis),
            ..Faults::default()
        };
        groups.insert(name.unwrap_or(&item).trim().to_owned(), own);
    }
    for name in variables.failing_groups.unwrap_or_default().0 {
        groups.entry(name).or_default().percent_of_error = Some(100.0);
    }
    let all = Faults {
        percent_of_error: Some(variables.percent_of_error.0),
        latency_ms: Some(millis(variables.latency_ms)),
        failure_latency_ms: variables.failure_latency_ms.map(millis),
        calls_per_second: variables.calls_per_second.map(|count| count.0 as u32),
        ..Faults::default()
    };
    Ok(FaultBoard::new(all, groups))
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn reliable_groups_never_fail_and_may_have_a_latency_of_their_own() {
        let read = |list| faults(&Env::new(crate::DEFAULTS, [("RELIABLE_GROUPS", list)]));
        let board = read("a, b = 3s").unwrap();
        let met = ["a", "b", "c"]
            .map(|group| board.of(group, Instant::now()))
            .map(|faults| (faults.percent_of_error.unwrap(), faults.latency_ms.unwrap()));
        assert_eq!(met, [(0.0, 20), (0.0, 3000), (75.0, 20)]);
        assert!(read("a=soon").unwrap_err().to_string().contains("a=soon"));
    }
}
