"""A plan brought to life on Ray Serve: placement, replicas, the OpenAI API and metrics."""
