name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0
  RUSTUP_TOOLCHAIN: "1.95"
  RUST_TEST_THREADS: 4

jobs:
  make:
    name: make ${{ matrix.target }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      # For the logins over TLS.
      FEATURES: ${{ matrix.target == 'test-kafka' && 'tls' || '' }}
    strategy:
      fail-fast: false
      matrix:
        # test-compose pulls the official images here.
        target: [lint, test, test-kafka, test-browser, test-postgres, test-examples, test-loops, test-deployment, test-tls, test-compose, test-install]
        os: [ubuntu-24.04]
        include:
          - { target: test, os: macos-15 }
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rustfmt,clippy
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: 17
          cache: maven
      - uses: actions/setup-go@v5
        if: matrix.target == 'lint'
        with:
          go-version-file: bench/franz-go/go.mod
          cache-dependency-path: bench/franz-go/go.sum
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: ${{ matrix.os }}-${{ matrix.target }}-${{ hashFiles('Cargo.lock') }}
      - run: sudo apt-get update && sudo apt-get install -y postgresql
        if: matrix.target == 'test-postgres'
      - run: sudo apt-get update && sudo apt-get install -y prometheus
        if: matrix.target == 'test-deployment'
      # macOS starts with 256 open files, and the tests run many clients at once.
      - run: ulimit -n 4096 && make ${{ matrix.target }}
