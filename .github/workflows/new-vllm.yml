# Checks what the plugin knows of vLLM against its newest release. A failure names each fact that is gone.
name: Newest vLLM

on:
  schedule:
    - cron: "47 4 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: new-vllm

jobs:
  facts:
    name: Check the facts
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: exec make .venv/ready
      - run: exec .venv/bin/pytest tests/real/test_vllm_facts.py
        env:
          FACTS_BUILD: vllm>=0.36
