#!/usr/bin/env bash
# Install into .venv, cross-compile ResNet-18's layers for aarch64, then build and time them on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet .
.venv/bin/python scripts/build.py resnet18 --target aarch64
.venv/bin/tvmconv build resnet18 --output dist/host
.venv/bin/tvmconv bench dist/host
