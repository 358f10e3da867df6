//! Bounds on the time and the memory that request bodies take.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use futures_util::{StreamExt, stream};
use http_body_util::Limited;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connections::{Connection, READ_TIMEOUT};

/// A body of more than this is read on only while it is one of [`MAX_LARGE_BODIES`].
const SMALL_BODY_BYTES: usize = 64 * 1024;
pub(super) const MAX_LARGE_BODIES: usize = 4;

struct Upload {
    chunks: BodyDataStream,
    connection: Connection,
    large_bodies: Arc<Semaphore>,
    /// `None` until the handler asks for the body.
    bytes_read: Option<usize>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Upload {
    async fn next_chunk(mut self) -> Option<(Result<Bytes, axum::Error>, Self)> {
        if self.bytes_read.is_none() {
            self.connection.wait_at_most(READ_TIMEOUT);
        }
        let bytes_read = self.bytes_read.get_or_insert(0);
        if *bytes_read > SMALL_BODY_BYTES && self.turn.is_none() {
            self.turn = Arc::clone(&self.large_bodies).acquire_owned().await.ok();
        }
        let chunk = self.chunks.next().await?;
        *bytes_read += chunk.as_ref().map_or(0, Bytes::len);
        Some((chunk, self))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.connection.stop_waiting();
    }
}

/// A late body closes the connection. A 4xx would tell a consumer that its record is bad.
pub(super) fn bounded(body: Body, connection: Connection, large_bodies: Arc<Semaphore>) -> Body {
    if body.is_end_stream() {
        return body;
    }
    let upload = Upload {
        chunks: body.into_data_stream(),
        connection,
        large_bodies,
        bytes_read: None,
        turn: None,
    };
    Body::from_stream(stream::unfold(upload, Upload::next_chunk).fuse())
}

/// Gives the handler a body that is over the limit at once, so that it refuses in its own way.
pub async fn refuse_declared_over(State(limit): State<usize>, request: Request) -> Request {
    let declared = request.headers().get(CONTENT_LENGTH);
    let declared = declared.and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if declared.is_none_or(|length| length <= limit as u64) {
        return request;
    }
    let is_on_its_way = !request.headers().contains_key(EXPECT);
    request.map(|body| {
        // Closing with unread bytes resets the connection, and the client would miss the answer.
        if is_on_its_way {
            let discard = body.into_data_stream().all(async |chunk| chunk.is_ok());
            tokio::spawn(tokio::time::timeout(READ_TIMEOUT, discard));
        }
        Body::new(Limited::new(Body::from("over"), 0))
    })
}
