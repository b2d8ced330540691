"""Typed configuration, and its composition from `conf/` and overrides."""
