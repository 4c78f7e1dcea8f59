#!/usr/bin/env python3
"""`headcount count` as a Ray job, with the settings in count.toml. Flags and variables override them."""

from _entry import run_command

run_command("count")
