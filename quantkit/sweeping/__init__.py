"""What `sweep` decides: which forms to make, what each costs, and which to recommend."""
