//! A record's headers as bytes. rdkafka's own accessors panic on a name that is not UTF-8.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

/// A name and a value. Kafka lets a name repeat and a value be null, and checks neither for UTF-8.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// In their order.
#[allow(unsafe_code)]
pub fn headers_of<'a>(message: &'a BorrowedMessage<'_>) -> Vec<Header<'a>> {
    let mut list = null_mut();
    // SAFETY: the message is live, and keeps the list.
    if unsafe { rd_kafka_message_headers(message.ptr(), &mut list) } != NO_ERROR {
        return Vec::new();
    }
    let header_at = |index| {
        let (mut name, mut value, mut size) = (null(), null(), 0);
        // SAFETY: on success the name is a C string, and the value is null or has `size` bytes.
        // Both belong to the message, which outlives `'a`.
        unsafe {
            let code = rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size);
            (code == NO_ERROR).then(|| {
                let bytes = || std::slice::from_raw_parts(value.cast::<u8>(), size);
                let name = CStr::from_ptr(name).to_bytes();
                (name, (!value.is_null()).then(bytes))
            })
        }
    };
    (0..).map_while(header_at).collect()
}
