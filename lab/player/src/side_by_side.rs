//! Several runs at once.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

use cluster::lock;
use tokio::runtime::Handle;

/// Works on `jobs` items at once, and blocks until it has all the results, in the items' order.
///
/// Each job has a thread, since making or closing a client blocks. In one task that would hold up
/// every other run's timeline, on a busy machine for longer than their timeouts.
pub fn side_by_side<T, R: Send>(
    items: impl Iterator<Item = T> + Send,
    jobs: usize,
    work: impl AsyncFn(T) -> R + Sync,
) -> Vec<R> {
    let (runtime, items) = (Handle::current(), Mutex::new(items.enumerate()));
    let job = || {
        let mine = std::iter::from_fn(|| lock(&items).next());
        Vec::from_iter(mine.map(|(index, item)| (index, runtime.block_on(work(item)))))
    };
    let mut results = thread::scope(|scope| {
        let threads = Vec::from_iter((0..jobs).map(|_| scope.spawn(job)));
        let ended = threads.into_iter().map(|it| it.join());
        Vec::from_iter(ended.flat_map(|it| it.unwrap_or_else(|panic| resume_unwind(panic))))
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_run_that_blocks_holds_up_no_other() {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        let work = async |item| match item {
            0 => lock(&receiver)
                .recv_timeout(Duration::from_secs(60))
                .is_ok(),
            _ => sender.send(()).is_err(),
        };
        assert_eq!(side_by_side(0..2, 2, work), [true, false]);
    }
}
