#!/usr/bin/env python3
"""`headcount preprocess` as a Ray job, with the settings in preprocess.toml. Flags and variables override them."""

from _entry import run_command

run_command("preprocess")
