# Builds what a version ships, and attaches it to the run. It publishes nothing.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  wheel-and-chart:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: azure/setup-helm@v4
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: helm package docker/helm --destination dist
      - name: Check that the tag is the version of both
        run: ls "dist/limpet-${GITHUB_REF_NAME#v}-py3-none-any.whl" "dist/limpet-${GITHUB_REF_NAME#v}.tgz"
      - uses: actions/upload-artifact@v4
        with: {name: wheel-and-chart, path: dist}

  image:
    needs: wheel-and-chart
    runs-on: ubuntu-latest
    strategy:
      matrix:
        part: [router, engine]
    env:
      PART: ${{ matrix.part }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --file "docker/$PART.Dockerfile" --tag "limpet-$PART:${GITHUB_REF_NAME#v}" .
      - run: docker run --rm "limpet-$PART:${GITHUB_REF_NAME#v}" --help
      - run: docker save "limpet-$PART:${GITHUB_REF_NAME#v}" | zstd -T0 >"limpet-$PART.tar.zst"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.part }}-image
          path: limpet-${{ matrix.part }}.tar.zst
          compression-level: 0
