"""`tierroute replay`: its flags, and its report."""
