#!/usr/bin/env python3
"""The same as `tvmconv build`."""

import sys

from tvmconv.cli import main

sys.exit(main(["build", *sys.argv[1:]]))
