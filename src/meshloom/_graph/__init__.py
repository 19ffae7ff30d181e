"""A program: its nodes, the rule and the traits of each primitive, printing, verifying, and jaxprs in and out."""

from meshloom._graph import rules as rules  # Each declares its primitives.
