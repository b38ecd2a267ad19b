"""Searches for the cheapest model that meets a budget."""
