# One image for every service: `retry-lab service NAME` runs each of them.
#
#   docker compose build --build-arg tls=true         TLS and SCRAM, for a cluster of your own
#   docker compose build --build-arg profile=release  optimised code, and a longer build
#
# No BuildKit syntax here, so that docker-compose 1.29 builds it too.

# The manifests with empty sources. They seldom change, so editing a lesson compiles no dependency.
FROM debian:bookworm-slim AS skeleton
WORKDIR /src
COPY . .
RUN find . -type f ! -name 'Cargo.*' ! -name lib.rs ! -name main.rs ! -name build.rs -delete \
    && find . -type d -empty -delete \
    && for file in $(find . -name '*.rs'); do echo 'fn main() {}' >"$file"; done

FROM rust:1.95-bookworm AS build
ARG tls=false
ARG profile=dev
ENV CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false
WORKDIR /src
# librdkafka is optimised whatever the profile, which takes about eight times as long as -O0.
RUN case "$tls" in \
      true) features='--features tls' ;; \
      false) features= ;; \
      *) echo "the build argument tls is '$tls'; it must be true or false" >&2; exit 1 ;; \
    esac \
    && if [ "$profile" = dev ]; then echo "export CFLAGS='-O0 -g0'" >/build.sh; fi \
    && echo "cargo build --locked --package retry-lab --profile $profile $features" >>/build.sh
COPY --from=skeleton /src .
RUN sh /build.sh 2>&1
COPY . .
# COPY keeps the files' own times, which cargo would take for older than the empty sources.
RUN find . -path ./target -prune -o -name '*.rs' -exec touch {} + \
    && sh /build.sh 2>&1 \
    && strip -o /retry-lab target/*/retry-lab

FROM debian:bookworm-slim
RUN useradd --uid 10001 --user-group lab && install -d -o lab -g lab /data
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /retry-lab /usr/local/bin/
USER 10001
WORKDIR /data
ENTRYPOINT ["retry-lab"]
CMD ["--help"]
