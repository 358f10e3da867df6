//! `SERVICE_HEADER_<NAME>`: headers for every call, from a variable or from a file that is rotated.
//!
//! No message here shows a value, nor a path, which may be a secret in the wrong variable.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use common::kafka::lock;
use common::settings::{BadSetting, Env, clean, text};
use common::time::Timer;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use tracing::{info, warn};

const PREFIX: &str = "SERVICE_HEADER_";
const FILE_SUFFIX: &str = "_FILE";
/// Stands for the file's text in the header's own variable, as in `Bearer {file}`.
const PLACEHOLDER: &str = "{file}";
const MAX_FILE_BYTES: u64 = 64 * 1024;
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long after a file has changed or gone the service's replicas may disagree about the token.
const ROTATION: Duration = Duration::from_secs(60);

/// These, and all that begin with `kafka-`, describe the record or the connection.
const RESERVED: [&str; 11] = [
    "connection",
    "content-length",
    "expect",
    "idempotency-key",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "x-consumer-group",
    "x-record-key",
];

/// Whether a variable adds a header to the calls.
pub fn is_header_variable(variable: &str) -> bool {
    variable.starts_with(PREFIX)
}

pub(crate) struct ServiceHeaders(Arc<Mutex<Latest>>);

struct Latest {
    headers: HeaderMap,
    file_changed_at: Option<Instant>,
}

impl ServiceHeaders {
    /// Reads the headers, and goes on reading their files in the background.
    pub(crate) fn watch(env: &Env) -> anyhow::Result<Self> {
        let (headers, files) = read(env)?;
        warn_of_likely_slips(env);
        if !headers.is_empty() {
            let names: Vec<&str> = headers.keys().map(HeaderName::as_str).collect();
            info!(target: "relay", event = "service_headers", "each call has the headers {}", names.join(", "));
        }
        let latest = Arc::new(Mutex::new(Latest {
            headers,
            file_changed_at: None,
        }));
        for file in files {
            // A thread, since a read from a mounted volume can hang.
            let latest = Arc::downgrade(&latest);
            std::thread::Builder::new().spawn(move || file.follow(&latest))?;
        }
        Ok(Self(latest))
    }

    pub(crate) fn current(&self) -> HeaderMap {
        lock(&self.0).headers.clone()
    }

    pub(crate) fn is_rotating(&self) -> bool {
        (lock(&self.0).file_changed_at).is_some_and(|at| at.elapsed() < ROTATION)
    }
}

fn warn_of_likely_slips(env: &Env) {
    for (variable, text) in env.effective() {
        let is_quoted = |quote| text.starts_with(quote) && text.trim_end().ends_with(quote);
        let is_value = is_header_variable(variable) && !variable.ends_with(FILE_SUFFIX);
        if is_value && ['"', '\''].into_iter().any(is_quoted) {
            warn!(
                event = "quoted_header",
                "{variable} is in quotes, and they are sent too"
            );
        } else if variable.starts_with("SERVICE_HEADER") && !is_header_variable(variable) {
            warn!(
                event = "unknown_variable",
                "{variable} is ignored: a header's variable is {PREFIX}<NAME>"
            );
        }
    }
}

fn read(env: &Env) -> Result<(HeaderMap, Vec<HeaderFile>), BadSetting> {
    let (mut headers, mut files) = (HeaderMap::new(), Vec::new());
    let variables = env.effective();
    for (&variable, &text) in variables
        .iter()
        .filter(|(name, _)| is_header_variable(name))
    {
        let refuse = |reason: String| env.refuse(variable, reason);
        let value_variable = variable.strip_suffix(FILE_SUFFIX);
        let name = header_name(value_variable.unwrap_or(variable)).map_err(refuse)?;
        let file_variable = format!("{variable}{FILE_SUFFIX}");
        let value = if let Some(value_variable) = value_variable {
            let file = HeaderFile {
                variable: variable.to_owned(),
                path: clean(text).to_owned(),
                template: (*variables.get(value_variable).unwrap_or(&PLACEHOLDER)).to_owned(),
                name: name.clone(),
            };
            let value = file.read().map_err(refuse)?;
            files.push(file);
            value
        } else {
            let value = header_value(text).map_err(refuse)?;
            match (env.is_given(&file_variable), text.contains(PLACEHOLDER)) {
                (false, false) => value,
                (true, true) => continue,
                (false, true) => {
                    return Err(refuse(format!(
                        "it has {PLACEHOLDER}, so {file_variable} must be set"
                    )));
                }
                (true, false) => {
                    return Err(refuse(format!(
                        "{file_variable} is set too: unset one, or write {PLACEHOLDER} where the file's text goes, as in Bearer {PLACEHOLDER}"
                    )));
                }
            }
        };
        if headers.insert(&name, value).is_some() {
            return Err(refuse(format!(
                "another variable sets the header {name} too"
            )));
        }
    }
    Ok((headers, files))
}

fn header_name(variable: &str) -> Result<HeaderName, String> {
    let name = variable.strip_prefix(PREFIX).unwrap_or_default();
    let name = HeaderName::try_from(name.replace('_', "-"))
        .map_err(|_| format!("expected a header's name after {PREFIX}, such as X_API_KEY"))?;
    if RESERVED.contains(&name.as_str()) || name.as_str().starts_with("kafka-") {
        return Err(format!("the header {name} is the relay's own"));
    }
    Ok(name)
}

/// HTTP drops the blanks around a value anyway.
fn header_value(text: &str) -> Result<HeaderValue, String> {
    let text = text.trim();
    let value = HeaderValue::from_str(text).ok();
    let mut value = (value.filter(|_| text.is_ascii() && !text.is_empty()))
        .ok_or("expected one line of ASCII text")?;
    value.set_sensitive(true);
    Ok(value)
}

struct HeaderFile {
    variable: String,
    path: String,
    template: String,
    name: HeaderName,
}

impl HeaderFile {
    fn read(&self) -> Result<HeaderValue, String> {
        let text = text::read(self.path.as_ref(), MAX_FILE_BYTES)
            .map_err(|error| format!("cannot read the file: {error}"))?;
        match text.trim() {
            "" => Err("the file is empty".to_owned()),
            text => header_value(&self.template.replace(PLACEHOLDER, text)),
        }
    }

    /// A file is often missing or empty in the middle of a rotation, so the last value stays.
    fn follow(self, latest: &Weak<Mutex<Latest>>) {
        let variable = &self.variable;
        let mut reminder = None;
        while let Some(latest) = latest.upgrade() {
            let read = self.read();
            metrics::gauge!("relay_header_file_unreadable", "variable" => variable.clone())
                .set(u8::from(read.is_err()));
            match read {
                Ok(value) => {
                    reminder = None;
                    let old = lock(&latest).headers.insert(&self.name, value.clone());
                    if old != Some(value) {
                        lock(&latest).file_changed_at = Some(Instant::now());
                        // Its own target, so that it stays when `delivered` is turned off.
                        info!(target: "relay", event = "header_rotated", "{variable} has a new value");
                    }
                }
                Err(error) => {
                    if reminder.is_none() {
                        lock(&latest).file_changed_at = Some(Instant::now());
                    }
                    let every = || Timer::now_and_every(Duration::from_secs(30));
                    if reminder.get_or_insert_with(every).is_due() {
                        warn!(
                            event = "header_file_unreadable",
                            error, "{variable} keeps its last value"
                        );
                    }
                }
            }
            std::thread::sleep(REREAD_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::env_with;

    const VALUE: &str = "SERVICE_HEADER_AUTHORIZATION";
    const FILE: &str = "SERVICE_HEADER_AUTHORIZATION_FILE";

    fn from_file(bytes: &[u8], template: &str) -> Result<HeaderMap, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let env = env_with(&[(FILE, file.path().to_str().unwrap()), (VALUE, template)]);
        read(&env)
            .map(|(headers, _)| headers)
            .map_err(|error| error.0)
    }

    #[test]
    fn a_variable_names_its_header_and_keeps_its_value() {
        let (headers, _) = read(&env_with(&[("SERVICE_HEADER_X_Api_KEY", "\"a #b\"\r")])).unwrap();
        assert_eq!(headers["x-api-key"], "\"a #b\"");
        assert!(!format!("{headers:?}").contains("a #b"));
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        for text in ["a b", "a b\n", "a b\r\n\r\n", "\u{feff}a b \n"] {
            assert_eq!(
                from_file(text.as_bytes(), "").unwrap()["authorization"],
                "a b"
            );
        }
        assert_eq!(
            from_file(b"a\n", "Bearer {file}").unwrap()["authorization"],
            "Bearer a"
        );
    }

    #[test]
    fn a_refusal_names_the_variable_and_the_cause_but_no_secret() {
        let variables = |given: &[_]| read(&env_with(given)).err().unwrap().0;
        let file = |bytes: &[u8], template| from_file(bytes, template).unwrap_err();
        let twice = [
            ("SERVICE_HEADER_A_B", "hunter2"),
            ("SERVICE_HEADER_a-b", "hunter2"),
        ];
        for (error, cause) in [
            (
                variables(&[(VALUE, "hunter2\nHost: x")]),
                "one line of ASCII",
            ),
            (variables(&[(VALUE, "“hunter2”")]), "one line of ASCII"),
            (variables(&[(VALUE, "hunter2 {file}")]), "_FILE must be set"),
            (
                variables(&[(FILE, "Bearer hunter2")]),
                "cannot read the file",
            ),
            (
                variables(&[("SERVICE_HEADER_", "hunter2")]),
                "a header's name",
            ),
            (
                variables(&[("SERVICE_HEADER_KAFKA_KEY", "hunter2")]),
                "relay's own",
            ),
            (
                variables(&[("SERVICE_HEADER_CONTENT_LENGTH", "1")]),
                "relay's own",
            ),
            (variables(&twice), "sets the header a-b too"),
            (file(b"hunter2", "hunter2"), "is set too"),
            (file(b"\n", "Bearer {file}"), "empty"),
            (file(b"hunter2\nhunter2", ""), "one line of ASCII"),
            (file(b"hunter2\xe9", ""), "UTF-8"),
            (file(&b"hunter2".repeat(10_000), ""), "over 65536 bytes"),
        ] {
            assert!(
                error.starts_with(PREFIX) && error.contains(cause),
                "{error}"
            );
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
