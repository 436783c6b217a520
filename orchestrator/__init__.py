"""Plan, place and serve LLM replicas with tensor, expert and decode context parallelism."""

__version__ = "0.1.0"
