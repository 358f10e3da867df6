use std::time::Duration;

/// Capped exponential backoff with jitter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) initial: Duration,
    pub(crate) max: Duration,
}

impl Backoff {
    /// The wait after the given number of failures. Jitter keeps records that failed together from
    /// coming back together, at the cap too.
    pub(crate) fn delay(self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        // 2^64 ns is beyond any cap, and a finite factor keeps a zero backoff at zero.
        let factor = 2f64.powi(failures.saturating_sub(1).min(64) as i32);
        let max = self.max.as_secs_f64();
        let nominal = (self.initial.as_secs_f64() * factor).min(max);
        let (low, high) = (nominal * 0.75, (nominal * 1.25).min(max));
        Duration::try_from_secs_f64(low + (high - low) * random.f64())
            .map_or(self.max, |delay| delay.min(self.max))
    }
}
