"""The supervisor: which replicas run, and which of them takes a request."""
