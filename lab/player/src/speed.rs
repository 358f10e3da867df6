//! `--speed`: the same run, with every duration divided.

use std::time::Duration;

use settings::{Count, Delays, Millis, Rate};

use crate::scenario::{Step, Test};
use crate::stack::{Runnable, Variables};

pub(crate) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// To whole milliseconds, and a wait stays a wait.
pub(crate) fn divide(time: Duration, speed: f64) -> Duration {
    let millis = (time.as_millis() as f64 / speed).round() as u64;
    Duration::from_millis(millis.max(u64::from(!time.is_zero()))).min(DAY)
}

/// To a whole rate, and a limit stays a limit.
fn multiply(per_second: u32, speed: f64) -> u32 {
    (f64::from(per_second) * speed).ceil() as u32
}

pub(crate) fn speed_up_step(step: &mut Step, speed: f64) {
    match step {
        Step::Outage(length) => length.0 = divide(length.0, speed),
        Step::Faults(faults) => {
            let faster = |millis| divide(Duration::from_millis(millis), speed).as_millis() as u64;
            faults.latency_ms = faults.latency_ms.map(faster);
            faults.failure_latency_ms = faults.failure_latency_ms.map(faster);
            faults.outage_ms = faults.outage_ms.map(faster);
            faults.calls_per_second = faults.calls_per_second.map(|it| multiply(it, speed));
        }
        Step::Wait(condition) => {
            for test in &mut condition.0 {
                if let Test::Elapsed(time) | Test::Unobserved(time) | Test::Idle(time) = test {
                    *time = divide(*time, speed);
                }
            }
        }
        _ => {}
    }
}

/// Defaults too. A value that cannot be read is left for its service to refuse.
pub(crate) fn speed_up_variables(service: &dyn Runnable, variables: &mut Variables, speed: f64) {
    let env = service.env(variables);
    for (name, value) in env.effective() {
        let scaled = match (name, value.parse::<Millis>(), value.parse::<Rate>()) {
            ("RECORDS_PER_SECOND", _, Ok(rate)) => {
                format!("{:.4}", (rate.0 * speed).clamp(0.0002, 1e6))
            }
            ("CALLS_PER_SECOND", ..)
                if let Ok(Count::<0, { u32::MAX as u64 }>(limit)) = value.parse() =>
            {
                multiply(limit as u32, speed).to_string()
            }
            ("RETRY_DELAYS_MS", ..) if let Ok(Delays(delays)) = value.parse() => {
                let faster = delays
                    .iter()
                    .map(|&it| divide(it, speed).as_millis().to_string());
                Vec::from_iter(faster).join(",")
            }
            // No broker allows less.
            ("RECORD_LOCK_MS", Ok(time), _) => {
                divide(time.0, speed).as_millis().max(1000).to_string()
            }
            // A real call takes its time at any speed, and must not time out by accident.
            ("SERVICE_TIMEOUT_MS", Ok(time), _) if !env.is_given(name) => {
                divide(time.0, speed.min(5.0)).as_millis().to_string()
            }
            (_, Ok(time), _) if name.ends_with("_MS") || name == "DURATION_SLEEP_SERVICE_FAIL" => {
                divide(time.0, speed).as_millis().to_string()
            }
            _ => continue,
        };
        variables.insert(name.to_owned(), scaled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_calls_stays_a_limit() {
        let mut step = toml::from_str("faults.calls_per_second = 1").unwrap();
        speed_up_step(&mut step, 0.5);
        speed_up_step(&mut step, 3.0);
        assert_eq!(step.to_string(), "set faults calls_per_second=3");
    }
}
