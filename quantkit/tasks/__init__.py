"""What a model is for: how it is called (a `Task`), and how its answers are judged (a `Judge`)."""
