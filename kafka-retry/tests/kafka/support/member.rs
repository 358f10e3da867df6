use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;

use futures_util::future::LocalBoxFuture;
use kafka_retry::{Builder, Error, Failure, Record};
use metrics::atomics::AtomicU64;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tokio::sync::oneshot;

use super::{Ledger, wait_until};

/// A consumer on a runtime of its own, with its log and its metrics.
pub(crate) struct Member {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Result<(), Error>>>,
    log: Arc<Log>,
    metrics: Arc<Metrics>,
}

impl Member {
    pub(crate) fn start<H>(builder: Builder, handler: H) -> Self
    where
        H: AsyncFn(Record) -> Result<(), Failure> + Send + 'static,
    {
        Self::run(async move |stopped| {
            run_boxed(builder, &|record| Box::pin(handler(record)), stopped).await
        })
    }

    /// A member whose handler notes each record and succeeds.
    pub(crate) fn noting(builder: Builder, ledger: &Ledger) -> Self {
        Self::failing(builder, ledger, |_| false)
    }

    /// A member whose handler asks for a retry of some records, and notes the others.
    pub(crate) fn failing(
        builder: Builder,
        ledger: &Ledger,
        fails: impl Fn(&Record) -> bool + Send + 'static,
    ) -> Self {
        let ledger = ledger.clone();
        Self::start(builder, async move |record| {
            if fails(&record) {
                return Err(Failure::retry("unavailable"));
            }
            ledger.note(&record);
            Ok(())
        })
    }

    pub(crate) fn run(
        run: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<(), Error> + Send + 'static,
    ) -> Self {
        Self::run_on(tokio::runtime::Builder::new_current_thread(), run)
    }

    pub(crate) fn run_on(
        mut runtime: tokio::runtime::Builder,
        run: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<(), Error> + Send + 'static,
    ) -> Self {
        LazyLock::force(&LATE_METRICS);
        let (stop, stopped) = oneshot::channel();
        let (log, metrics) = (Arc::<Log>::default(), Arc::<Metrics>::default());
        let (writer, recorder) = (Arc::clone(&log), Arc::clone(&metrics));
        let thread = std::thread::spawn(move || {
            let subscriber = tracing_subscriber::fmt()
                .with_ansi(false)
                .with_max_level(tracing::Level::DEBUG);
            let _log = tracing::subscriber::set_default(subscriber.with_writer(writer).finish());
            let _metrics = metrics::set_default_local_recorder(&recorder);
            runtime.enable_all().build().unwrap().block_on(run(stopped))
        });
        Self {
            stop: Some(stop),
            thread: Some(thread),
            log,
            metrics,
        }
    }

    pub(crate) fn begin_stop(&mut self) {
        self.stop = None;
    }

    #[track_caller]
    pub(crate) fn stop(&mut self) {
        self.begin_stop();
        self.result().unwrap();
    }

    #[track_caller]
    pub(crate) fn result(&mut self) -> Result<(), Error> {
        let thread = self.thread.take().unwrap();
        wait_until("the run ends", || thread.is_finished());
        thread.join().unwrap()
    }

    pub(crate) fn log(&self) -> Vec<String> {
        self.log.0.lock().unwrap().clone()
    }

    /// The log's lines with this `event` field.
    pub(crate) fn events(&self, event: &str) -> Vec<String> {
        let field = format!("event={event:?}");
        let log = self.log.0.lock().unwrap();
        let lines = log.iter().filter(|line| line.contains(&field));
        lines.cloned().collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_event(&self, event: &str) -> String {
        wait_until(&format!("{event} is logged"), || {
            !self.events(event).is_empty()
        });
        self.events(event).remove(0)
    }

    /// By the name after `kafka_retry_`, and after a colon each the values of its labels but `group`.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        let find = |metrics: &Metrics| metrics.0.lock().unwrap().get(name).cloned();
        match find(&self.metrics).or_else(|| find(&LATE_METRICS)) {
            Some(counter) if name.contains("_total") => counter.load(SeqCst) as f64,
            Some(gauge) => f64::from_bits(gauge.load(SeqCst)),
            None => f64::NAN,
        }
    }
}

/// With one type for all handlers, the consumer is compiled once, and not for each test.
async fn run_boxed<'a>(
    builder: Builder,
    handler: &'a dyn Fn(Record) -> LocalBoxFuture<'a, Result<(), Failure>>,
    stopped: oneshot::Receiver<()>,
) -> Result<(), Error> {
    builder.build(handler)?.run(stopped).await
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut log = self.log();
            let frequent = [
                "attempt_failed",
                "client_stats",
                "\"paused\"",
                "\"resumed\"",
            ];
            log.retain(|line| !frequent.iter().any(|event| line.contains(event)));
            eprint!("{}", log[log.len().saturating_sub(30)..].concat());
        } else if self.thread.is_some() {
            self.stop();
        }
    }
}

#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(line).into_owned();
        self.0.lock().unwrap().push(text);
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Metrics(Mutex<HashMap<String, Arc<AtomicU64>>>);

/// Metrics that name a topic are registered later and on the polling thread, for all members alike.
static LATE_METRICS: LazyLock<Arc<Metrics>> = LazyLock::new(|| {
    let recorder = Arc::<Metrics>::default();
    assert!(metrics::set_global_recorder(Arc::clone(&recorder)).is_ok());
    recorder
});

impl Metrics {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let mut labels = key.labels();
        assert_eq!(labels.next().unwrap().key(), "group");
        let name = key.name().strip_prefix("kafka_retry_").unwrap().to_owned();
        let name = labels.fold(name, |name, label| name + ":" + label.value());
        Arc::clone(self.0.lock().unwrap().entry(name).or_default())
    }
}

impl Recorder for Metrics {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
