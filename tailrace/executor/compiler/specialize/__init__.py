"""Specializing, or partial evaluation: what is left of a block once the shapes of its feeds are known."""
