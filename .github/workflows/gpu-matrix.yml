# Set-up: docs/runners.md. No trigger here may be one that a fork can cause.
name: GPU matrix

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      versions:
        description: Build specs, separated by spaces, such as "0.19.0 0.25.1 nightly"
        type: string

permissions: {}

concurrency:
  group: gpu-matrix-${{ github.event_name == 'schedule' && 'scheduled' || github.run_id }}

jobs:
  test:
    name: Test on ${{ matrix.label }}
    # The schedule waits until the repository has named its runners.
    if: github.event_name == 'workflow_dispatch' || vars.VLLM_RUNNERS != ''
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(vars.VLLM_RUNNERS || '[{"label":"gpu","gpus":1}]') }}
    runs-on: [self-hosted, "${{ matrix.label }}"]
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./
        with:
          vllm: ${{ inputs.versions || vars.VLLM_VERSIONS || 'nightly' }}
          gpus: ${{ matrix.gpus }}
          args: -n auto

  report:
    name: Report
    needs: test
    if: always() && needs.test.result != 'skipped'
    permissions:
      contents: read
      actions: read # to fetch the earlier results
      pages: write # to publish the page
      id-token: write # Pages checks where a deployment comes from
    uses: ./.github/workflows/report.yml
