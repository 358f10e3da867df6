//! Runs attempts concurrently, in slots that are reused.
//!
//! A task, a timer or a `FuturesUnordered` entry would each cost an allocation for every attempt.

use std::any::Any;
use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use tokio::task::coop::has_budget_remaining;
use tracing::Span;

use crate::engine::Ticket;
use crate::failure::{Failure, FailureKind};
use crate::record::Record;
use crate::shared::lock;

pub(crate) struct Workers<H, F> {
    handler: H,
    timeout: Duration,
    slots: Vec<Slot<F>>,
    free: Vec<usize>,
    wakeups: Arc<Wakeups>,
    to_poll: VecDeque<usize>,
    /// No attempt times out before this.
    next_timeout: Option<Instant>,
    pub(crate) finished: Vec<(Ticket, Result<(), Failure>)>,
}

struct Slot<F> {
    future: Pin<Box<Option<F>>>,
    attempt: Option<Attempt>,
    signal: Arc<Signal>,
    waker: Waker,
}

struct Attempt {
    ticket: Ticket,
    deadline: Instant,
    span: Span,
}

#[derive(Default)]
struct Wakeups {
    slots: Mutex<Vec<usize>>,
    runner: AtomicWaker,
}

struct Signal {
    slot: usize,
    queued: AtomicBool,
    wakeups: Arc<Wakeups>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            lock(&self.wakeups.slots).push(self.slot);
            self.wakeups.runner.wake();
        }
    }
}

impl<H, F> Workers<H, F>
where
    H: FnMut(Record) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    pub(crate) fn new(handler: H, timeout: Duration) -> Self {
        Self {
            handler,
            timeout,
            slots: Vec::new(),
            free: Vec::new(),
            wakeups: Arc::default(),
            to_poll: VecDeque::new(),
            next_timeout: None,
            finished: Vec::new(),
        }
    }

    /// Starts an attempt and runs it as far as it goes without waiting.
    pub(crate) fn start(&mut self, ticket: Ticket, record: Record) {
        let index = self.free.pop().unwrap_or_else(|| self.add_slot());
        let slot = &mut self.slots[index];
        let span = tracing::debug_span!(
            "attempt",
            topic = record.topic(),
            partition = record.partition(),
            offset = record.offset(),
            attempt = record.attempt(),
        );

        let first_poll = guarded(&span, || {
            slot.future.set(Some((self.handler)(record)));
            slot.poll()
        });
        match first_poll {
            Poll::Ready(result) => self.finish(index, ticket, result),
            Poll::Pending => {
                let deadline = Instant::now() + self.timeout;
                self.next_timeout.get_or_insert(deadline);
                slot.attempt = Some(Attempt {
                    ticket,
                    deadline,
                    span,
                });
            }
        }
    }

    /// Polls the attempts that were woken. Says whether some are left for the next turn.
    pub(crate) fn poll_woken(&mut self, cx: &Context<'_>) -> bool {
        self.wakeups.runner.register(cx.waker());
        self.to_poll.extend(lock(&self.wakeups.slots).drain(..));
        // Once Tokio's budget is spent, its sockets and timers only answer "later".
        while has_budget_remaining()
            && let Some(index) = self.to_poll.pop_front()
        {
            let slot = &mut self.slots[index];
            slot.signal.queued.store(false, SeqCst);
            let Some(attempt) = slot.attempt.take() else {
                continue;
            };
            match guarded(&attempt.span, || slot.poll()) {
                Poll::Ready(result) => self.finish(index, attempt.ticket, result),
                Poll::Pending => slot.attempt = Some(attempt),
            }
        }
        !self.to_poll.is_empty()
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.next_timeout
    }

    pub(crate) fn time_out(&mut self, now: Instant) {
        if self.next_timeout.is_some_and(|due| due <= now) {
            let message = format!(
                "no answer within the attempt time-out of {:?}",
                self.timeout
            );
            self.cut_short(
                |attempt| attempt.deadline <= now,
                FailureKind::Timeout,
                &message,
            );
        }
    }

    /// Drops the attempts whose partition has gone. The engine ignores their reports.
    pub(crate) fn drop_stale(&mut self, stale: &HashSet<Ticket>) {
        self.cut_short(
            |attempt| stale.contains(&attempt.ticket),
            FailureKind::Cancelled,
            "the partition has gone",
        );
    }

    fn cut_short(&mut self, is_meant: impl Fn(&Attempt) -> bool, kind: FailureKind, message: &str) {
        for index in 0..self.slots.len() {
            if let Some(attempt) = self.slots[index]
                .attempt
                .take_if(|attempt| is_meant(attempt))
            {
                self.finish(index, attempt.ticket, Err(Failure::new(kind, message)));
            }
        }
        let running = self.slots.iter().filter_map(|slot| slot.attempt.as_ref());
        self.next_timeout = running.map(|attempt| attempt.deadline).min();
    }

    fn finish(&mut self, index: usize, ticket: Ticket, result: Result<(), Failure>) {
        // Dropping a future runs the user's code too. The outcome stands whatever that does.
        let _ = catch_unwind(AssertUnwindSafe(|| self.slots[index].future.set(None)));
        self.free.push(index);
        self.finished.push((ticket, result));
    }

    fn add_slot(&mut self) -> usize {
        let slot = self.slots.len();
        let signal = Arc::new(Signal {
            slot,
            queued: AtomicBool::new(false),
            wakeups: Arc::clone(&self.wakeups),
        });
        self.slots.push(Slot {
            future: Box::pin(None),
            attempt: None,
            waker: Waker::from(Arc::clone(&signal)),
            signal,
        });
        slot
    }
}

impl<F: Future> Slot<F> {
    fn poll(&mut self) -> Poll<F::Output> {
        match self.future.as_mut().as_pin_mut() {
            Some(future) => future.poll(&mut Context::from_waker(&self.waker)),
            None => Poll::Pending,
        }
    }
}

/// Runs the user's code in its span, and makes a panic a failed attempt.
fn guarded(
    span: &Span,
    poll: impl FnOnce() -> Poll<Result<(), Failure>>,
) -> Poll<Result<(), Failure>> {
    let _entered = span.enter();
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
        let message = format!("the handler panicked: {}", panic_text(&*panic));
        Poll::Ready(Err(Failure::new(FailureKind::Panic, message)))
    })
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}
