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
      recipes: ${{ steps.plan.outputs.recipes }}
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
        run: |
          "$RUNNER_TEMP/hubtool/bin/python" .github/scripts/plan.py >> "$GITHUB_OUTPUT"

  reproduce:
    name: Reproduce ${{ matrix.recipe.name }} (${{ matrix.os }})
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        recipe: ${{ fromJSON(needs.plan.outputs.recipes) }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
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
        name: Pull the release, and read which version made it
        env:
          REPO: ${{ matrix.recipe.repo }}
        # pull has checked the manifest, so the version is only digits, letters and dots.
        run: |
          bin="$RUNNER_TEMP/hubtool/bin"
          "$bin/hubtool" pull --out "$RUNNER_TEMP/release" -- "$REPO"
          "$bin/python" -c 'import json, sys; print("tag=v" + json.load(sys.stdin)["hubtool"])' \
            < "$RUNNER_TEMP/release/hubtool.json" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: refs/tags/${{ steps.made.outputs.tag }}
          path: made-by
          persist-credentials: false
      - name: Install that version
        env:
          EXTRA: ${{ matrix.recipe.extra }}
        run: .github/scripts/install made-by "$RUNNER_TEMP/made-by" "$EXTRA"
      - name: Build again, and compare
        working-directory: made-by
        env:
          SOURCE: ${{ matrix.recipe.local_source }}
        run: |
          "$RUNNER_TEMP/made-by/bin/hubtool" reproduce "$RUNNER_TEMP/release" ${SOURCE:+"--source=$SOURCE"} |
            sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
