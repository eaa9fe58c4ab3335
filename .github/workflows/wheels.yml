name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # One runner could build them all, but each can use only those for its own processor.
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq bubblewrap
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # For bubblewrap.
      - run: python scripts/build_wheels.py dist --machine "$(uname -m)"
      - run: python scripts/bare_install.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist
