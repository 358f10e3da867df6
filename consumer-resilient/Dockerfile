# The relay alone, optimised and with TLS. In the project's root:
#
#   docker build --file consumer-resilient/Dockerfile --tag relay .
#
# It is no stage of the other Dockerfile, since a builder without BuildKit would build it for the demo too.

FROM docker.io/library/rust:1.95-bookworm AS build
# Debian's OpenSSL, which has its security updates and need not be compiled.
ENV OPENSSL_NO_VENDOR=1
ARG features=tls
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package consumer-resilient --features "$features" \
    && strip -o /relay target/release/consumer-resilient \
    && rm -rf target

FROM docker.io/library/debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/lib/*-linux-gnu/libssl.so.3 /usr/lib/*-linux-gnu/libcrypto.so.3 /usr/lib/
COPY --from=build /relay /usr/local/bin/
ENV METRICS_ADDR=0.0.0.0:9090 RUST_LOG=info,consumer_resilient=warn
EXPOSE 9090
USER 10001:10001
ENTRYPOINT ["relay"]
