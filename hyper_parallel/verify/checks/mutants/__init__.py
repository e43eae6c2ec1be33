"""Mutation testing of rules: single changes to the source of a rule, each of which layout replay should catch."""
