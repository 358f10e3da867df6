//! The kinds of handler, behind one interface for the runner.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::JoinHandle;

use crate::{Failure, Record};

/// What a [`Consumer`](crate::Consumer) calls. The builder's `build` methods make all there are.
pub trait Handler: sealed::Call {}

impl<H: sealed::Call> Handler for H {}

/// Public only so that `Handler` can rest on it.
#[allow(unreachable_pub)]
pub(crate) mod sealed {
    use crate::{Failure, Record};

    pub enum Answer {
        Whole(Result<(), Failure>),
        Each(Vec<Result<(), Failure>>),
    }

    pub trait Call {
        type Future: Future;

        fn call(&mut self, records: impl Iterator<Item = Record>) -> Option<Self::Future>;
        fn answer(output: <Self::Future as Future>::Output) -> Answer;
    }
}

use sealed::{Answer, Call};

impl<H, F> Call for H
where
    H: FnMut(Record) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    type Future = F;

    fn call(&mut self, mut records: impl Iterator<Item = Record>) -> Option<F> {
        records.next().map(self)
    }

    fn answer(output: Result<(), Failure>) -> Answer {
        Answer::Whole(output)
    }
}

/// What a batch handler answers: a result for each record, in their order, or one failure for all.
pub type BatchResult = Result<Vec<Result<(), Failure>>, Failure>;

/// A handler of batches. See [`Builder::build_batch`](crate::Builder::build_batch).
pub struct Batches<H>(pub(crate) H);

impl<H, F> Call for Batches<H>
where
    H: FnMut(Vec<Record>) -> F,
    F: Future<Output = BatchResult>,
{
    type Future = F;

    fn call(&mut self, records: impl Iterator<Item = Record>) -> Option<F> {
        Some(self.0(records.collect()))
    }

    fn answer(output: BatchResult) -> Answer {
        output.map_or_else(|failure| Answer::Whole(Err(failure)), Answer::Each)
    }
}

/// An attempt in a task of its own, which ends with it.
pub(crate) struct Spawned(pub(crate) JoinHandle<Result<(), Failure>>);

impl Future for Spawned {
    type Output = Result<(), Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match ready!(Pin::new(&mut self.0).poll(cx)).map_err(|error| error.try_into_panic()) {
            Ok(result) => Poll::Ready(result),
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down, which is no fault of the record's.
            Err(Err(_)) => Poll::Pending,
        }
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        self.0.abort();
    }
}
