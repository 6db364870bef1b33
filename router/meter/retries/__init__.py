"""When a failed request is sent again, how all calls slow down after a 429, and when a failing model is spared."""
