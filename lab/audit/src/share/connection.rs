//! A connection to one broker, for one request at a time.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::RDKafkaRespErr;

use crate::wire::Fields;

const CLIENT_ID: &str = "retriable-consumer-audit";
const MOST_ANSWER_BYTES: u32 = 64 << 20;
/// Shorter than a broker's usual limits for idling and for a login's life.
const LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub(super) struct Api {
    pub(super) key: i16,
    pub(super) version: i16,
    is_flexible: bool,
}

impl Api {
    pub(super) const fn plain(key: i16, version: i16) -> Self {
        let is_flexible = false;
        Self {
            key,
            version,
            is_flexible,
        }
    }

    pub(super) const fn flexible(key: i16, version: i16) -> Self {
        let is_flexible = true;
        Self {
            key,
            version,
            is_flexible,
        }
    }
}

pub(super) trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    opened_at: Instant,
}

impl Connection {
    pub(super) fn over(stream: Box<dyn Stream>) -> Self {
        let opened_at = Instant::now();
        Self { stream, opened_at }
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.opened_at.elapsed() < LIFETIME
    }

    /// After an error the connection is of no more use.
    pub(super) fn ask<T>(
        &mut self,
        api: Api,
        request: &[u8],
        read: impl FnOnce(&mut Fields<'_>) -> Option<T>,
    ) -> Result<T> {
        // The correlation id is two of these, and always 0.
        let header = [api.key, api.version, 0, 0, CLIENT_ID.len() as i16].map(i16::to_be_bytes);
        let tags: &[u8] = if api.is_flexible { &[0] } else { &[] };
        let frame = [header.as_flattened(), CLIENT_ID.as_bytes(), tags, request].concat();
        (self.stream).write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat())?;

        let mut size = [0; 4];
        self.stream.read_exact(&mut size).context("no answer")?;
        let size = u32::from_be_bytes(size);
        ensure!(
            size <= MOST_ANSWER_BYTES,
            "an answer of {size} bytes is too large"
        );
        let mut answer = vec![0; size as usize];
        self.stream
            .read_exact(&mut answer)
            .context("no whole answer")?;
        let mut fields = Fields::new(&answer, api.is_flexible);
        let header = fields.int().and_then(|_correlation| fields.skip_tags());
        (header.and_then(|()| read(&mut fields))).context("a malformed answer")
    }
}

/// For an answer's error code, and the message that goes with it.
pub(super) fn check(code: i16, message: &str) -> Result<()> {
    let code = RDKafkaRespErr::try_from(i32::from(code)).map_or(Code::Unknown, Code::from);
    ensure!(
        code == Code::NoError,
        "{}",
        format!("{code} {message}").trim_end()
    );
    Ok(())
}
