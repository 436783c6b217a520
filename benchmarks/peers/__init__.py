"""The product beside its peers, over HTTP. docs/performance.md has the method and the results."""
