name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # As root on Debian, .ci/run installs Prometheus and Chromium, so their tests are not skipped.
    container:
      image: python:3.11-bookworm
      options: --init  # reaps the processes that the tests kill
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"  # a second copy of torch's CUDA libraries could fill the disk
