from dataclasses import replace
from itertools import product

from orchestrator.planner.latency import choose_batching, dcp_gain, dcp_wins_from, predict
from orchestrator.spec.workload import Workload
from tests.planner.latency.deployments import EXPERTS, GQA, MLA, deployed, shape


def tuned(deployment, workload, memory_for=None, **options):
    memory_for = memory_for or (lambda settings: deployment.memory)
    given = deployment.model, deployment.devices, deployment.engine, deployment.layout
    settings = choose_batching(*given, deployment.settings, workload, memory_for, **options)
    return replace(deployment, settings=settings, memory=memory_for(settings))


def test_slots_leave_room_for_twice_each_groups_clients():
    workload = Workload(1000, 500, 256)
    assert tuned(deployed(), workload).settings.max_num_seqs == 512
    spread = deployed("tp=1,dp=4,replicas=2", shape(GQA, EXPERTS))
    assert tuned(spread, workload).settings.max_num_seqs == 64


def test_pinned_slots_are_kept():
    chosen = tuned(deployed(max_num_seqs=3), Workload(1000, 500, 256), pinned_seqs=True)
    assert chosen.settings.max_num_seqs == 3


def test_arrivals_get_the_slots_that_they_fill():
    workload = Workload(200, 1000, request_rate=10)
    chosen = tuned(deployed(), workload)
    predicted = predict(chosen, workload)
    assert predicted.limit is None
    assert 64 < 2 * predicted.running <= chosen.settings.max_num_seqs < 4 * predicted.running


def test_the_batch_shrinks_to_meet_a_tpot_target_unless_its_queue_breaks_the_ttft_target():
    workload = Workload(1000, 500, 256, tpot_ms=12)
    assert 11 < predict(tuned(deployed(), workload), workload).tpot_ms <= 12
    assert tuned(deployed(), replace(workload, ttft_ms=1000)).settings.max_num_seqs == 512


def test_limits_shrink_until_they_fit_in_memory():
    plain = deployed()

    def memory_for(settings):
        fits = settings.max_num_seqs <= 8 and settings.max_num_batched_tokens <= 2048
        return plain.memory if fits else None

    settings = tuned(plain, Workload(1000, 500, 64), memory_for).settings
    assert (settings.max_num_seqs, settings.max_num_batched_tokens) == (8, 2048)


def test_the_smallest_limits_come_back_if_nothing_fits():
    settings = tuned(deployed(), Workload(1000, 500, 64), lambda settings: None).settings
    assert (settings.max_num_seqs, settings.max_num_batched_tokens) == (1, 128)


def test_empty_slots_give_their_recurrent_state_back_to_kv():
    plain, workload = deployed(), Workload(9000, 2000, 128)

    def memory_for(settings):
        state = 1000 * settings.max_num_seqs
        return replace(plain.memory, state_bytes=state, kv_tokens=400_000 - state)

    assert predict(tuned(plain, workload, memory_for), workload).running >= 32


def test_the_chunk_shrinks_where_its_workspace_is_wanted_for_kv():
    plain = deployed()

    def memory_for(settings):
        return replace(plain.memory, kv_tokens=50_000 - 4 * settings.max_num_batched_tokens)

    assert (
        tuned(plain, Workload(1000, 2000, 64), memory_for).settings.max_num_batched_tokens == 2048
    )


def test_a_step_has_room_for_every_draft_row():
    settings = tuned(deployed(speculative_tokens=15), Workload(10, 500, 512)).settings
    assert settings.max_num_batched_tokens >= 16 * settings.max_num_seqs == 16 * 1024


def test_dcp_wins_from_a_length_that_falls_as_clients_are_added():
    pair = [deployed(layout, shape(MLA)) for layout in ("tp=8,dcp=8", "tp=8")]
    few, many = Workload(1, 1000, 2), Workload(1, 1000, 32)
    length = dcp_wins_from(*pair, few)
    assert dcp_gain(*pair, replace(few, input_len=length)) > 1
    assert dcp_gain(*pair, replace(few, input_len=round(length / 1.06))) < 1
    assert dcp_wins_from(*pair, many) < length / 3


def test_the_crossover_agrees_with_the_workloads_own_prediction():
    pair = [deployed(layout, shape(MLA)) for layout in ("tp=8,dcp=8", "tp=8")]
    for clients, input_len in product((2, 32, 512), (1, 20, 100, 3000, 60_000)):
        workload = Workload(input_len, 4000, clients)
        length = dcp_wins_from(*pair, workload)
        assert (length is not None and length <= input_len) == (dcp_gain(*pair, workload) > 1)


def test_dcp_may_never_win_or_always():
    dcp, workload = deployed("tp=8,dcp=8", shape(MLA), max_model_len=4096), Workload(1, 1000, 8)
    assert dcp_wins_from(dcp, deployed("tp=8", shape(MLA)), workload) is None
    assert dcp_wins_from(dcp, deployed("tp=8", shape(MLA), kv_tokens=2000), workload) == 0
