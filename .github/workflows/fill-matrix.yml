# Runs the published matrix's empty cells, those of a new release first, and proposes the results.
# The repository's settings must allow GitHub Actions to create pull requests.
name: Fill the matrix

on:
  schedule:
    - cron: "7 5 * * 2"
  workflow_dispatch:

permissions: {}

concurrency:
  group: fill-matrix

jobs:
  fill:
    name: Run the empty cells
    runs-on: ubuntu-24.04
    timeout-minutes: 340
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: exec make .venv/ready
      - run: exec .venv/bin/python -m docs.publish releases
      - run: exec make docs-fill FILL=--max-disk=0
        timeout-minutes: 320
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        # Filling fails while a cell stays empty, and what it did run is still worth having.
        if: always()
        with:
          name: fill
          path: vllm-results/fill
          if-no-files-found: ignore

  # This job may write, so it runs no code of vLLM's.
  propose:
    name: Open a pull request
    needs: fill
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write # to push the branch
      pull-requests: write # to propose it
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: fill
          merge-multiple: true
          path: vllm-results/fill
      - run: exec .github/scripts/propose.sh vllm-results/fill
        env:
          GH_TOKEN: ${{ github.token }}
