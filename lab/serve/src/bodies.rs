//! Bounds on the time and the memory that request bodies take.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::waits::{Connection, READ_TIMEOUT};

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
