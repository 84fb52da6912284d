"""The commands, as functions: recipe, fetch, plan, write, verify, describe, publish."""
