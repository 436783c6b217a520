"""What a rank's steps really allocate."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from orchestrator.spec.generation import Request, Sampling


def peak_workspace_bytes(replica, prompts, max_tokens):
    """Rank 0's arena and step metadata, and the most that torch held beside them at any moment."""
    for index, prompt in enumerate(prompts):
        replica.engine.add(Request(f"measured {index}", prompt, Sampling(max_tokens)))
    transient = 0
    while replica.engine.has_work:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            replica.engine.step()
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        transient = max(transient, *accumulate((event.nbytes() for event in events), initial=0))
    return replica.rank0.workspace.nbytes + replica.rank0.batch.nbytes + transient
