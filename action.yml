name: Publish with hubtool
description: Converts locked recipes, verifies them, and publishes them to the Hugging Face Hub. For Linux runners.

inputs:
  recipe:
    description: The name of a recipe in ./recipes, or of a built-in one. Separate several with commas or spaces.
    required: true
  to:
    description: The repo of a single recipe, as NAMESPACE/NAME. The default is the recipe's own.
  format:
    description: One format, or several with commas. The default is the recipe's own.
  token:
    description: A token that may write to the repo. Without one, trusted publishing is used.
  read-token:
    description: A token that may read the recipe's private or gated sources.
  stream-over:
    description: A recipe with sources over this size is built and published in one streaming step. The default is 3GB.
  tag:
    description: A tag for the commit.

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.11"
        update-environment: false
    - name: Install the core
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$GITHUB_ACTION_PATH/.github/scripts/install" "$GITHUB_ACTION_PATH" "$RUNNER_TEMP/hubtool"
    - id: plan
      name: Read the recipe
      shell: bash
      env:
        RECIPE: ${{ inputs.recipe }}
        FORMAT: ${{ inputs.format }}
        REPO: ${{ inputs.to }}
        NEEDS_REPO: "true"
        STREAM_OVER: ${{ inputs.stream-over }}
        HUBTOOL_READ_TOKEN: ${{ inputs.read-token || env.HF_TOKEN }}
      run: |
        RECIPES="${RECIPE:?Give the input recipe.}" \
          "$RUNNER_TEMP/hubtool/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/plan.py" >> "$GITHUB_OUTPUT"
    - name: Install the route
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRA: ${{ fromJSON(steps.plan.outputs.tools).extra }}
      run: |
        "$GITHUB_ACTION_PATH/.github/scripts/install" "$GITHUB_ACTION_PATH" "$RUNNER_TEMP/hubtool" "$EXTRA"
    - name: Install llama.cpp
      if: fromJSON(steps.plan.outputs.tools).llama
      shell: bash
      run: |
        "$GITHUB_ACTION_PATH/.github/scripts/install-llama" "$RUNNER_TEMP/llama"
    - name: Install whisper.cpp
      if: fromJSON(steps.plan.outputs.tools).whisper
      shell: bash
      run: |
        "$GITHUB_ACTION_PATH/.github/scripts/install-whisper" "$RUNNER_TEMP/whisper"
    - name: Convert and verify
      if: steps.plan.outputs.small != '[]'
      shell: bash
      env:
        JOBS: ${{ steps.plan.outputs.small }}
        FORMAT: ${{ inputs.format }}
        HUBTOOL_READ_TOKEN: ${{ inputs.read-token || env.HF_TOKEN }}
      run: |
        "$RUNNER_TEMP/hubtool/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/each.py" build
    - name: Publish
      if: steps.plan.outputs.small != '[]'
      shell: bash
      env:
        JOBS: ${{ steps.plan.outputs.small }}
        TAG: ${{ inputs.tag }}
        HF_TOKEN: ${{ inputs.token }}
      run: |
        "$RUNNER_TEMP/hubtool/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/each.py" publish
    - name: Convert, verify and publish
      if: steps.plan.outputs.large != '[]'
      shell: bash
      env:
        JOBS: ${{ steps.plan.outputs.large }}
        FORMAT: ${{ inputs.format }}
        TAG: ${{ inputs.tag }}
        HF_TOKEN: ${{ inputs.token }}
        HUBTOOL_READ_TOKEN: ${{ inputs.read-token || env.HF_TOKEN }}
      run: |
        "$RUNNER_TEMP/hubtool/bin/python" "$GITHUB_ACTION_PATH/.github/scripts/each.py" stream
    - name: Report the recipes that failed
      shell: bash
      run: |
        if [ -f "$RUNNER_TEMP/failed" ]; then
          echo "These recipes failed. Their errors are in the steps above."
          cat "$RUNNER_TEMP/failed"
          rm "$RUNNER_TEMP/failed"
          exit 1
        fi
