"""`show` and `diff`: they read saved reports and the agent's history."""
