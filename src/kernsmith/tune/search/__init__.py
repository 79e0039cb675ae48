"""What to try next: the points of a space, what is known of them, cost models, and the order of tasks."""
