# Finds a new release of a dependency that breaks the project, before a user does.
name: Newest dependencies

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: newest

jobs:
  newest:
    name: Lint and test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: exec make lock UPGRADE=--upgrade
      - run: exec git diff requirements-dev.lock
      - run: exec .ci/run
      - run: exec make test-long
