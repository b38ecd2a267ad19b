"""The ways to judge a model's answers. A file here that defines `JUDGE` is found without being listed."""

import importlib
import pkgutil

from quantkit.evaluation.judges.judge import Judge
from quantkit.runtime.program import Program


def judge_for(program: Program) -> Judge:
    """The most specific of those that suit a float model, which is set up as its task calls it."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    judges: list[Judge] = [module.JUDGE for module in modules if hasattr(module, "JUDGE")]
    return max((judge for judge in judges if judge.suits(program)), key=lambda judge: judge.specificity)
