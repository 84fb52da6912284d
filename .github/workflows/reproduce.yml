# Builds each published release again, on two kinds of processor, with the version of hubtool that made it.
name: Reproduce

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
    inputs:
      recipes:
        description: Recipe names, separated by spaces. The default is all of them.
        type: string

permissions:
  contents: read

concurrency:
  group: reproduce

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: List the recipes
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      rebuilds: ${{ steps.plan.outputs.rebuilds }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the core
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool"
      - id: plan
        name: Make the matrix
        env:
          RECIPES: ${{ inputs.recipes }}
          NAMESPACE: ${{ vars.HF_NAMESPACE }}
          NEEDS_REPO: "true"
          STREAM_OVER: ${{ vars.STREAM_OVER }}
          HUBTOOL_READ_TOKEN: ${{ secrets.HF_READ_TOKEN }}
        run: |
          "$RUNNER_TEMP/hubtool/bin/python" .github/scripts/plan.py >> "$GITHUB_OUTPUT"

  reproduce:
    name: Reproduce ${{ matrix.recipe.name }} (${{ matrix.recipe.os }})
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.plan.outputs.rebuilds) }}
    runs-on: ${{ matrix.recipe.os }}
    timeout-minutes: ${{ matrix.recipe.large && 360 || 60 }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the core
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool"
      - id: made
        name: Read which version made the release
        env:
          REPO: ${{ matrix.recipe.repo }}
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
        run: |
          "$RUNNER_TEMP/hubtool/bin/python" .github/scripts/manifest.py "$REPO" "$RUNNER_TEMP/hubtool.json" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: refs/tags/${{ steps.made.outputs.tag }}
          path: made-by
          persist-credentials: false
      - name: Install that version
        env:
          EXTRA: ${{ matrix.recipe.extra }}
        run: .github/scripts/install made-by "$RUNNER_TEMP/made-by" "$EXTRA"
      - name: Install that version's llama.cpp
        if: matrix.recipe.llama
        run: made-by/.github/scripts/install-llama "$RUNNER_TEMP/llama"
      - name: Install that version's whisper.cpp
        if: matrix.recipe.whisper
        run: made-by/.github/scripts/install-whisper "$RUNNER_TEMP/whisper"
      - name: Build again, and compare
        working-directory: made-by
        env:
          RELEASE: ${{ matrix.recipe.repo }}@${{ steps.made.outputs.commit }}
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
          SOURCE: ${{ matrix.recipe.local_source }}
        run: |
          "$RUNNER_TEMP/made-by/bin/hubtool" reproduce ${SOURCE:+"--source=$SOURCE"} -- "$RELEASE" |
            sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
