# A tag such as v0.2.0 builds the wheels, trains with each beside every torch that it serves, and
# publishes them. A run that is started by hand publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # One job for all Pythons, which share libaliquot.
  build:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 240
    env:
      ALIQUOT_CUDA: "ON"
      # The compiler of torch's own wheels.
      CXX: /opt/rh/gcc-toolset-13/root/usr/bin/g++
      CUDAHOSTCXX: /opt/rh/gcc-toolset-13/root/usr/bin/g++
      # The runtime is linked in. That of CUDA 12 also runs on the drivers for 13.
      CUDACXX: /usr/local/cuda-12.8/bin/nvcc
      CUDAARCHS: 75-real;80-real;90-real;100-real;120
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag names the version
        if: github.ref_type == 'tag'
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Install the compilers
        run: |
          dnf install -y dnf-plugins-core epel-release
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y ccache gcc-toolset-13-gcc-c++ cuda-nvcc-12-8 cuda-cudart-devel-12-8
      - name: Build the wheels and the source archive
        run: |
          make wheel PYTHON=python3.12 ARGS="--platform manylinux_2_28_x86_64" \
            PYTHONS="python3.10 python3.11 python3.12 python3.13 python3.14 python3.15"
          build/wheel-tools/bin/uv build --sdist --python python3.12
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/aliquot-*
          if-no-files-found: error

  check:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    env:
      PYTHON_VERSION: ${{ matrix.python }}
      # The disk cannot hold every torch's CUDA libraries at once.
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: make test-wheel WHEEL="$(echo dist/*-"cp${PYTHON_VERSION/./}"-*.whl)" ARGS="--cpp"

  publish:
    if: github.event_name == 'push'
    needs: check
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Attach the files to a release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
      - uses: pypa/gh-action-pypi-publish@release/v1
