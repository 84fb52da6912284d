# One runner builds a small recipe, and another publishes it. A large one streams through a single runner.
# docs/guides/ci.md says what to set up first.
name: Release

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: ["recipes/**", "hubtool/recipes/builtin/**", "model_cards/**", "hubtool.lock"]
  workflow_dispatch:
    inputs:
      recipes:
        description: Recipe names, separated by spaces. The default is all of them.
        type: string

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: List the recipes
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      small: ${{ steps.plan.outputs.small }}
      large: ${{ steps.plan.outputs.large }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the core
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool"
      - name: Check that the tag is the version, which is how Reproduce finds this code again
        if: github.ref_type == 'tag'
        env:
          TAG: ${{ github.ref_name }}
        run: |
          version=$("$RUNNER_TEMP/hubtool/bin/hubtool" --version)
          [ "$TAG" = "v${version#hubtool }" ] || { echo "This is $version, so tag it v${version#hubtool }."; exit 1; }
      - id: plan
        name: Make the matrix
        env:
          RECIPES: ${{ inputs.recipes }}
          NAMESPACE: ${{ vars.HF_NAMESPACE }}
          NEEDS_REPO: ${{ github.event_name != 'pull_request' }}
          STREAM_OVER: ${{ vars.STREAM_OVER }}
          HUBTOOL_READ_TOKEN: ${{ secrets.HF_READ_TOKEN }}
        run: |
          "$RUNNER_TEMP/hubtool/bin/python" .github/scripts/plan.py >> "$GITHUB_OUTPUT"

  # The frameworks and the sources meet here, so this job holds nothing that can write to the Hub.
  build:
    name: Build ${{ matrix.recipe.name }}
    needs: plan
    if: needs.plan.outputs.small != '[]'
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.plan.outputs.small) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the route
        env:
          EXTRA: ${{ matrix.recipe.extra }}
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool" "$EXTRA"
      - name: Install llama.cpp
        if: matrix.recipe.llama
        run: .github/scripts/install-llama "$RUNNER_TEMP/llama"
      - name: Install whisper.cpp
        if: matrix.recipe.whisper
        run: .github/scripts/install-whisper "$RUNNER_TEMP/whisper"
      - name: Convert and verify
        env:
          RECIPE: ${{ matrix.recipe.name }}
          REPO: ${{ matrix.recipe.repo }}
          HUBTOOL_READ_TOKEN: ${{ secrets.HF_READ_TOKEN }}
        run: .github/scripts/build
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: github.event_name != 'pull_request'
        with:
          name: release-${{ matrix.recipe.name }}
          path: ${{ runner.temp }}/releases
          if-no-files-found: error
          include-hidden-files: true # `include` may name one, and the manifest then lists it
          overwrite: true # for a job that is run again
          compression-level: 0
          retention-days: 7

  publish:
    name: Publish ${{ matrix.recipe.name }}
    needs: [plan, build]
    # A recipe that failed has no artifact, and fails here too, without holding the others back.
    if: >-
      !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.small != '[]'
      && github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.plan.outputs.small) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    environment: hub
    permissions:
      contents: read
      id-token: write # signs the attestation, and logs in to the Hub
      attestations: write # stores the attestation
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the core
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release-${{ matrix.recipe.name }}
          path: ${{ runner.temp }}/releases
      - uses: actions/attest-build-provenance@4d101475d8b20a2381f78447822ac1eab6504dd8 # v4.2.2
        # GitHub attests for a private repository only on its Enterprise Cloud plan.
        if: ${{ !github.event.repository.private }}
        with:
          subject-path: ${{ runner.temp }}/releases/*/hubtool.json
      - name: Publish
        env:
          RELEASES: ${{ matrix.recipe.releases }}
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: .github/scripts/publish

  # A large release fits on no runner and in no artifact, so the job that builds it also holds the right to publish.
  stream:
    name: Stream ${{ matrix.recipe.name }}
    needs: plan
    if: needs.plan.outputs.large != '[]' && github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.plan.outputs.large) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    environment: hub
    permissions:
      contents: read
      id-token: write # signs the attestation, and logs in to the Hub
      attestations: write # stores the attestation
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install the route
        env:
          EXTRA: ${{ matrix.recipe.extra }}
        run: .github/scripts/install . "$RUNNER_TEMP/hubtool" "$EXTRA"
      - name: Install llama.cpp
        if: matrix.recipe.llama
        run: .github/scripts/install-llama "$RUNNER_TEMP/llama"
      - name: Install whisper.cpp
        if: matrix.recipe.whisper
        run: .github/scripts/install-whisper "$RUNNER_TEMP/whisper"
      - id: built
        name: Convert, verify and publish
        env:
          RECIPE: ${{ matrix.recipe.name }}
          REPO: ${{ matrix.recipe.repo }}
          RELEASES: ${{ matrix.recipe.releases }}
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HUBTOOL_READ_TOKEN: ${{ secrets.HF_READ_TOKEN }}
        run: .github/scripts/stream
      - uses: actions/attest-build-provenance@4d101475d8b20a2381f78447822ac1eab6504dd8 # v4.2.2
        # Never for a release that was on the Hub already, which this run cannot vouch for.
        if: steps.built.outputs.commit && !github.event.repository.private
        with:
          subject-path: ${{ runner.temp }}/releases/*/hubtool.json
