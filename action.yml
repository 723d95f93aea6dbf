name: vLLM repro
description: Test vLLM builds on your own GPUs or on simulated ones, bisect a bug, or merge the results into a matrix.

inputs:
  mode:
    description: "`test`, `bisect` or `report`."
    default: test
  gpus:
    description: test, bisect. The job fails if the runner has fewer GPUs, before or after. 0 for a CPU runner.
    default: "1"
  simulate:
    description: test, bisect. Simulated cards, such as `gb10 4xa30`; one for a bisect. Then `gpus` is not checked.
    default: ""
  name:
    description: test, bisect. Tells this job's artifact from those of the other jobs in the run.
    default: ${{ github.job }}-${{ strategy.job-index }}
  results:
    description: test, bisect. The results folder. A bisect resumes if it outlasts the job.
    default: ${{ runner.temp }}/vllm-repro/results
  requirements:
    description: test, bisect. A requirements file with what your own tests import.
    default: ""
  vllm:
    description: test. Build specs, separated by spaces or new lines.
    default: ""
  args:
    description: test, bisect. More arguments for the command, such as test paths, quoted as in a shell.
    default: ""
  case:
    description: bisect. A bug id, or a test.
    default: ""
  old:
    description: bisect. The older build's spec.
    default: ""
  new:
    description: bisect. The newer build's spec.
    default: ""
  title:
    description: report. The page's heading.
    default: vLLM matrix
  evidence-days:
    description: report. Older runs keep their verdicts in the history, and lose their logs.
    default: "30"
  token:
    description: "report. Finds the earlier results; needs `actions: read`."
    default: ${{ github.token }}

outputs:
  results:
    description: The results folder.
    value: ${{ inputs.results }}
  page:
    description: report. The name of the page's artifact, for actions/deploy-pages.
    value: vllm-page-${{ github.run_attempt }}

# Inputs reach the steps only as environment variables. Long steps `exec`, because a cancel signals
# nothing but a step's first process.
runs:
  using: composite
  steps:
    - name: Install pytest-vllm-repro
      id: install
      shell: bash
      env:
        MODE: ${{ inputs.mode }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/.github/scripts/install.py"

    - name: Name the cache
      id: cache
      if: inputs.mode == 'test' && inputs.simulate != ''
      shell: bash
      env:
        SPECS: ${{ inputs.vllm }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/cache.py" name

    - name: Restore the builds
      id: builds
      if: steps.cache.outputs.prefix != ''
      uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ steps.cache.outputs.folder }}/builds
        key: ${{ steps.cache.outputs.prefix }}-builds
        restore-keys: ${{ steps.cache.outputs.prefix }}-builds-

    - name: Restore the kernels
      id: kernels
      if: steps.cache.outputs.prefix != ''
      uses: actions/cache/restore@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ steps.cache.outputs.folder }}/engine-cache
        key: ${{ steps.cache.outputs.prefix }}-kernels
        restore-keys: ${{ steps.cache.outputs.prefix }}-kernels-

    - name: Check the kernels
      if: steps.cache.outputs.prefix != ''
      shell: bash
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/cache.py" check

    - name: Test
      if: inputs.mode == 'test'
      shell: bash
      env:
        GPUS: ${{ inputs.gpus }}
        SIMULATE: ${{ inputs.simulate }}
        RESULTS: ${{ inputs.results }}
        SPECS: ${{ inputs.vllm }}
        ARGS: ${{ inputs.args }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/measure.py" test

    - name: Bisect
      if: inputs.mode == 'bisect'
      shell: bash
      env:
        GPUS: ${{ inputs.gpus }}
        SIMULATE: ${{ inputs.simulate }}
        RESULTS: ${{ inputs.results }}
        CASE: ${{ inputs.case }}
        OLD: ${{ inputs.old }}
        NEW: ${{ inputs.new }}
        ARGS: ${{ inputs.args }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/measure.py" bisect

    - name: Clean up, and count the GPUs again
      if: always() && steps.install.outcome == 'success' && inputs.mode != 'report'
      shell: bash
      env:
        GPUS: ${{ inputs.gpus }}
        SIMULATE: ${{ inputs.simulate }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/measure.py" finish

    - name: Upload the results
      if: always() && steps.install.outcome == 'success' && inputs.mode != 'report'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: vllm-results-${{ inputs.name }}-${{ github.run_attempt }}
        path: ${{ inputs.results }}

    - name: Write the summary
      if: always() && steps.install.outcome == 'success' && inputs.mode == 'test'
      shell: bash
      env:
        RESULTS: ${{ inputs.results }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/report.py" summarise

    - name: Drop what this job did not use
      id: pack
      if: steps.cache.outputs.prefix != '' && !cancelled()
      shell: bash
      env:
        PREFIX: ${{ steps.cache.outputs.prefix }}
        RESTORED: ${{ steps.builds.outputs.cache-matched-key }} ${{ steps.kernels.outputs.cache-matched-key }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/cache.py" pack

    - name: Save the builds
      if: steps.pack.outputs.builds != '' && !cancelled()
      uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ steps.cache.outputs.folder }}/builds
        key: ${{ steps.pack.outputs.builds }}

    - name: Save the kernels
      if: steps.pack.outputs.kernels != '' && !cancelled()
      uses: actions/cache/save@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
      with:
        path: ${{ steps.cache.outputs.folder }}/engine-cache
        key: ${{ steps.pack.outputs.kernels }}

    - name: Find the earlier results
      id: earlier
      if: inputs.mode == 'report'
      shell: bash
      env:
        TOKEN: ${{ inputs.token }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/report.py" find

    - name: Download the earlier results
      if: inputs.mode == 'report' && steps.earlier.outputs.run != ''
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        name: vllm-history
        run-id: ${{ steps.earlier.outputs.run }}
        github-token: ${{ inputs.token }}
        path: ${{ runner.temp }}/vllm-repro/history

    - name: Download this run's results
      if: inputs.mode == 'report'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: vllm-results-*
        merge-multiple: true
        path: ${{ runner.temp }}/vllm-repro/history

    - name: Write the summary and the page
      if: inputs.mode == 'report'
      shell: bash
      env:
        TITLE: ${{ inputs.title }}
        EVIDENCE_DAYS: ${{ inputs.evidence-days }}
      run: exec "$RUNNER_TEMP/vllm-repro/venv/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/report.py" render

    - name: Keep the merged results for the next run
      if: inputs.mode == 'report'
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: vllm-history
        path: ${{ runner.temp }}/vllm-repro/history
        overwrite: true

    - name: Upload the page
      if: inputs.mode == 'report'
      uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
      with:
        name: vllm-page-${{ github.run_attempt }}
        path: ${{ runner.temp }}/vllm-repro/site
        retention-days: 30
