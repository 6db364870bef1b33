"""The simulated Managed Agents endpoints. Where the documentation is silent, they take the less convenient reading."""
