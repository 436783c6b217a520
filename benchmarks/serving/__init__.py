"""What the service adds to an engine, and how it holds up. Each prints its own figures."""
