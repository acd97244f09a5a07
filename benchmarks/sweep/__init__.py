"""The search for cliffs: sizes at which one step changes an op's time by more than its work."""
