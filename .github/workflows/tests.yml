name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # .ci/run would install these, but only root can.
      - run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap libopenblas0 qemu-user
      - run: sudo apt-get install -y -qq gcc-aarch64-linux-gnu libc6-dev-arm64-cross
        if: runner.arch == 'X64'
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # For bubblewrap.
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # torch's default build is large, and a runner's disk is small.
