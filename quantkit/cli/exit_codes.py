"""What the command exits with, other than 0 for success."""

MISSED_BUDGET = 1
DAMAGED = 1
BAD_INPUT = 2
INTERRUPTED = 130
