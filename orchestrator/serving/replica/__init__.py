"""One copy of a model as a Ray Serve deployment, on either engine."""
