"""`tune`: searches for the model and the effort of every step, and confirms the winner on held-out cases."""
