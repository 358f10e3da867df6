use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use kafka_retry::{Builder, Error, Failure, Record};
use metrics::atomics::AtomicU64;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tokio::sync::oneshot;

use super::{Ledger, wait_until};

/// A consumer on a current-thread runtime of its own, with its log and its metrics.
pub(crate) struct Member {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Result<(), Error>>>,
    log: Log,
    metrics: Metrics,
}

impl Member {
    pub(crate) fn start<H>(builder: Builder, handler: H) -> Self
    where
        H: AsyncFn(Record) -> Result<(), Failure> + Send + 'static,
    {
        Self::run(async move |stopped| builder.build(|record| handler(record))?.run(stopped).await)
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
        let (stop, stopped) = oneshot::channel();
        let (log, metrics) = (Log::default(), Metrics::default());
        let (writer, recorder) = (log.clone(), metrics.clone());
        let thread = std::thread::spawn(move || {
            let subscriber = tracing_subscriber::fmt()
                .with_ansi(false)
                .with_max_level(tracing::Level::DEBUG);
            let _log = tracing::subscriber::set_default(
                subscriber.with_writer(move || writer.clone()).finish(),
            );
            let _metrics = metrics::set_default_local_recorder(&recorder);
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .build()
                .unwrap();
            runtime.block_on(run(stopped))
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
        self.log
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|line| line.contains(&field))
            .cloned()
            .collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_event(&self, event: &str) -> String {
        wait_until(&format!("{event} is logged"), || {
            !self.events(event).is_empty()
        });
        self.events(event).remove(0)
    }

    /// By the name after `kafka_retry_`, and after a colon the value of a label other than `group`.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        let metrics = self.metrics.0.lock().unwrap();
        metrics
            .iter()
            .find(|(key, _)| key == name)
            .map_or(f64::NAN, |(_, read)| read())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let notable: Vec<&String> = log
                .iter()
                .filter(|line| !line.contains("attempt_failed"))
                .collect();
            notable
                .iter()
                .rev()
                .take(30)
                .rev()
                .for_each(|line| eprint!("{line}"));
        } else if self.thread.is_some() {
            self.stop();
        }
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0
            .lock()
            .unwrap()
            .push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

type Reader = Box<dyn Fn() -> f64 + Send>;

#[derive(Clone, Default)]
struct Metrics(Arc<Mutex<Vec<(String, Reader)>>>);

impl Metrics {
    fn register(&self, key: &Key, convert: fn(u64) -> f64) -> Arc<AtomicU64> {
        assert_eq!(key.labels().next().unwrap().key(), "group");
        let labels = key
            .labels()
            .skip(1)
            .map(|label| format!(":{}", label.value()));
        let name = key.name().strip_prefix("kafka_retry_").unwrap().to_owned()
            + &labels.collect::<String>();
        let cell = Arc::new(AtomicU64::new(0));
        let reader = Arc::clone(&cell);
        let read = move || convert(reader.load(std::sync::atomic::Ordering::SeqCst));
        self.0.lock().unwrap().push((name, Box::new(read)));
        cell
    }
}

impl Recorder for Metrics {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key, |count| count as f64))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key, f64::from_bits))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
