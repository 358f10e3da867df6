name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  archive:
    name: archive on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    strategy:
      matrix:
        # A binary needs a glibc as new as the one that it was built with. This image has 2.35.
        include:
          - { os: ubuntu-24.04, container: "buildpack-deps:22.04" }
          - { os: ubuntu-24.04-arm, container: "buildpack-deps:22.04" }
          - { os: macos-15-intel }
          - { os: macos-15 }
    steps:
      - uses: actions/checkout@v4
      - name: Give the container rustup, and let its git read the runner's checkout
        if: matrix.container
        shell: bash
        run: |
          curl --proto '=https' --silent --show-error --fail https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make dist
      - name: Run a scenario from the archive, whose version must be the tag's
        run: |
          tar -xzf target/dist/*.tar.gz -C "$RUNNER_TEMP"
          cd "$RUNNER_TEMP/retry-lab-${GITHUB_REF_NAME#v}"-*
          bin/retry-lab run no-retry-loses
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/dist/*.tar.gz
          if-no-files-found: error

  publish:
    needs: archive
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum -- *.tar.gz >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*.tar.gz SHA256SUMS
