"""The designs that a workflow can take, as routers and as workflow files."""
