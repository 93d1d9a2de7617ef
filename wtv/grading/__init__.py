"""A response's final answer, the rules that compare it, and a judge's prompt."""
