# One image for every service: `retry-lab service NAME` runs each of them.
#
#   BUILD_TLS=true docker compose build
#     adds TLS and SCRAM, for a cluster of your own
#   docker build --build-arg tls=true --build-arg profile=release --tag retry-lab .
#     is optimised too, and takes longer. consumer-resilient/Dockerfile has the relay alone.
#
# No BuildKit syntax here, so that docker-compose 1.29 builds it too.

# The workspace with empty programs. It stays the same when a source file is edited.
FROM docker.io/library/rust:1.95-bookworm AS manifests
WORKDIR /src
COPY . .
RUN find . -type f ! -path './.cargo/*' ! -name 'Cargo.*' ! -name lib.rs ! -name main.rs \
      ! -name build.rs ! -path '*/src/bin/*' -delete \
    && find . -type d -empty -delete \
    && find . -name '*.rs' -exec sh -c 'for file; do echo "pub fn main() { }" >"$file"; done' sh {} +

FROM docker.io/library/rust:1.95-bookworm AS build
ARG tls=false
ARG profile=dev
ENV CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false
# Huge pages for the compiler's allocator, which spares it about a tenth of its time.
ENV MALLOC_CONF=thp:always,metadata_thp:always
WORKDIR /src
# The dependencies have a layer of their own, so an edit compiles only this project again.
COPY --from=manifests /src .
RUN case "$tls" in \
      true) features=tls ;; \
      false) features= ;; \
      *) echo "the build argument tls is '$tls'; it must be true or false" >&2; exit 1 ;; \
    esac \
    && echo "cargo build --locked --package retry-lab --profile $profile --features '$features'" >/build \
    && sh /build 2>&1 \
    && find target -name '*.o' -delete
COPY . .
# Cargo goes by the files' times, and the real ones may be older than the empty ones.
RUN find . -path ./target -prune -o -name '*.rs' -exec touch {} + \
    && sh /build 2>&1 \
    && strip -o /retry-lab target/*/retry-lab \
    && rm -rf target

FROM docker.io/library/debian:bookworm-slim
RUN useradd --uid 10001 --user-group lab && install -d -o lab -g lab /data
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /retry-lab /usr/local/bin/
USER 10001
WORKDIR /data
ENTRYPOINT ["retry-lab"]
CMD ["--help"]
