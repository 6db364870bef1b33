"""Route work across Claude models under hard budgets."""
