"""Search, memory and latency prediction, and the reasons for a plan. No I/O."""
