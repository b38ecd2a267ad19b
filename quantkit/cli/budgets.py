"""Prints how a model stands against the device's budgets, and what each step saved and cost."""

from quantkit.cli.terminal import show, show_table
from quantkit.report.tables import SAVING_HEADERS, budgets_sentence, saving_rows
from quantkit.results.budgets import Budgets


def show_budgets(budgets: Budgets) -> None:
    if budgets.steps:
        show()
        show_table(SAVING_HEADERS, saving_rows(budgets), numeric=[1, 2])
    show(budgets_sentence(budgets))
