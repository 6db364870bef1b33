"""The outside world: the router, the graph, the API client, running tools, stores and workflow files."""
