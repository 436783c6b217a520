"""The HTTP endpoint. Gateways hold no state that matters, so there can be many."""
