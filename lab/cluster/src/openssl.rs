//! Left to itself, OpenSSL frees its locks when the process exits, and a librdkafka thread that
//! still runs then crashes on them. Only the first call to OpenSSL can turn that off, and any
//! client might make it, so this comes before `main`.
#![allow(unsafe_code)]

ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn keep_openssl_at_exit() {
        openssl_sys::init();
    }
}
