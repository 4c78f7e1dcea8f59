#!/usr/bin/env python3
"""`headcount train` as a Ray job, with the settings in train.toml. Flags and variables override them."""

from _entry import run_command

run_command("train")
