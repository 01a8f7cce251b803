"""For each type of op, the axes along which it can be cut, and the shapes of its results.

An op that has no rule here, or whose rule has no lane for the rows, runs on the whole batch.
"""

# Importing a module of rules enters them in the table.
from tfdist.model.rows import array_rules, math_rules, network_rules, text_rules  # noqa: F401
from tfdist.model.rows.rulebook import RULES

__all__ = ["RULES"]
