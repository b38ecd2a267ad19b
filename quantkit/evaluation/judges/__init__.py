"""The ways to judge a model's answers. A file here that defines `JUDGE` is found without being listed."""

from quantkit.discovery import defined_in
from quantkit.evaluation.judges.judge import Judge
from quantkit.runtime.program import Program


def judge_for(program: Program) -> Judge:
    """The most specific of those that suit a float model, which is set up as its task calls it."""
    judges: list[Judge] = defined_in(__name__, "JUDGE")
    return max((judge for judge in judges if judge.suits(program)), key=lambda judge: judge.specificity)
