"""One module an engine: the layouts it takes, and its command line."""
