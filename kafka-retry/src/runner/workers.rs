//! Runs calls concurrently, in slots that are reused.
//!
//! A task, a timer or a `FuturesUnordered` entry would each cost an allocation for every call.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::vec::Drain;

use futures_util::task::AtomicWaker;
use tokio::task::coop::has_budget_remaining;
use tokio::time::Instant;
use tracing::Span;

use crate::engine::{AttemptResult, CallId, CallResult, Failed};
use crate::failure::{Failure, FailureKind};
use crate::handler::Handler;
use crate::handler::sealed::Answer;
use crate::record::Record;
use crate::shared::lock;

pub(super) struct Workers<H: Handler> {
    handler: H,
    timeout: Duration,
    /// By the call's id.
    slots: Vec<Slot<H::Future>>,
    wakeups: Arc<Wakeups>,
    to_poll: VecDeque<CallId>,
    /// No call times out before this.
    next_timeout: Option<Instant>,
    pub(super) finished: Vec<(CallId, CallResult)>,
}

struct Slot<F> {
    future: Pin<Box<Option<F>>>,
    running: Option<Running>,
    signal: Arc<Signal>,
    waker: Waker,
}

struct Running {
    records: usize,
    deadline: Instant,
    span: Span,
}

#[derive(Default)]
struct Wakeups {
    slots: Mutex<Vec<CallId>>,
    runner: AtomicWaker,
}

struct Signal {
    slot: CallId,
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

impl<H: Handler> Workers<H> {
    pub(super) fn new(handler: H, timeout: Duration) -> Self {
        Self {
            handler,
            timeout,
            slots: Vec::new(),
            wakeups: Arc::default(),
            to_poll: VecDeque::new(),
            next_timeout: None,
            finished: Vec::new(),
        }
    }

    /// Starts a call with the next `len` records, and runs it as far as it goes without waiting.
    pub(super) fn start(&mut self, id: CallId, records: &mut Drain<'_, Record>, len: usize) {
        while self.slots.len() <= id {
            self.add_slot();
        }
        let own = &records.as_slice()[..len];
        // A handler that blocks can make a call wait beyond the end of its assignment.
        if own.iter().any(|record| record.source().has_ended()) {
            records.nth(len - 1);
            return self.finish(id, len, cancelled());
        }
        let span = tracing::debug_span!(
            "attempt",
            topic = own[0].topic(),
            partition = own[0].partition(),
            offset = own[0].offset(),
            attempt = own[0].attempt(),
        );

        let slot = &mut self.slots[id];
        let first_poll = guarded(&span, || {
            slot.future.set(self.handler.call(records.take(len)));
            slot.poll().map(H::answer)
        });
        match first_poll {
            Poll::Ready(answer) => self.finish(id, len, answer),
            Poll::Pending => {
                let deadline = Instant::now() + self.timeout;
                self.next_timeout.get_or_insert(deadline);
                slot.running = Some(Running {
                    records: len,
                    deadline,
                    span,
                });
            }
        }
    }

    /// Polls the calls that were woken. Says whether some are left for the next turn.
    pub(super) fn poll_woken(&mut self, cx: &Context<'_>) -> bool {
        self.wakeups.runner.register(cx.waker());
        self.to_poll.extend(lock(&self.wakeups.slots).drain(..));
        // Once Tokio's budget is spent, its sockets and timers only answer "later".
        while has_budget_remaining()
            && let Some(id) = self.to_poll.pop_front()
        {
            let slot = &mut self.slots[id];
            slot.signal.queued.store(false, SeqCst);
            let Some(running) = slot.running.take() else {
                continue;
            };
            match guarded(&running.span, || slot.poll().map(H::answer)) {
                Poll::Ready(answer) => self.finish(id, running.records, answer),
                Poll::Pending => slot.running = Some(running),
            }
        }
        !self.to_poll.is_empty()
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.next_timeout
    }

    pub(super) fn time_out(&mut self, now: Instant) {
        if self.next_timeout.is_none_or(|due| due > now) {
            return;
        }
        for id in 0..self.slots.len() {
            if let Some(late) = self.slots[id].running.take_if(|it| it.deadline <= now) {
                let message = format!(
                    "no answer within the attempt time-out of {:?}",
                    self.timeout
                );
                self.finish(id, late.records, failed(FailureKind::Timeout, message));
            }
        }
        let running = self.slots.iter().filter_map(|slot| slot.running.as_ref());
        self.next_timeout = running.map(|running| running.deadline).min();
    }

    pub(super) fn cancel(&mut self, id: CallId) {
        if let Some(running) = self.slots[id].running.take() {
            self.finish(id, running.records, cancelled());
        }
    }

    fn finish(&mut self, id: CallId, records: usize, answer: Answer) {
        // Dropping a future runs the user's code too. The result stands whatever that does.
        let _ = catch_unwind(AssertUnwindSafe(|| self.slots[id].future.set(None)));
        let result = match answer {
            Answer::Whole(result) => CallResult::Whole(describe(result)),
            Answer::Each(results) if results.len() == records => {
                CallResult::Each(results.into_iter().map(describe).collect())
            }
            Answer::Each(results) => {
                let message = format!(
                    "the handler gave {} results for {records} records",
                    results.len()
                );
                CallResult::Whole(describe(Err(Failure::retry(message))))
            }
        };
        self.finished.push((id, result));
    }

    fn add_slot(&mut self) {
        let signal = Arc::new(Signal {
            slot: self.slots.len(),
            queued: AtomicBool::new(false),
            wakeups: Arc::clone(&self.wakeups),
        });
        self.slots.push(Slot {
            future: Box::pin(None),
            running: None,
            waker: Waker::from(Arc::clone(&signal)),
            signal,
        });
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

#[inline]
fn describe(result: Result<(), Failure>) -> AttemptResult {
    result.map_err(|failure| {
        Box::new(Failed {
            kind: failure.kind,
            delay: failure.delay(),
            message: failure.message(),
            detail: failure.detail,
        })
    })
}

fn failed(kind: FailureKind, message: String) -> Answer {
    Answer::Whole(Err(Failure::new(kind, message)))
}

fn cancelled() -> Answer {
    failed(FailureKind::Cancelled, "the partition has gone".into())
}

/// Runs the user's code in its span, and makes a panic a failed attempt.
fn guarded(span: &Span, poll: impl FnOnce() -> Poll<Answer>) -> Poll<Answer> {
    let _entered = span.enter();
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
        let message = format!("the handler panicked: {}", panic_text(&*panic));
        Poll::Ready(failed(FailureKind::Panic, message))
    })
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}
