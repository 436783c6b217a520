import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.spec.errors import BadInputError
from orchestrator.spec.layout import Layout, parse_degrees


def test_only_tp_dp_pp_and_replicas_add_devices():
    layout = Layout(tp=4, dcp=2, dp=3, ep=12, pp=5, replicas=7)
    assert (layout.ranks, layout.devices) == (60, 420)
    assert layout.label == "tp=4,dcp=2,dp=3,ep=12,pp=5"


@given(st.builds(Layout, *[st.integers(1, 64)] * 6))
def test_a_layout_is_read_back_from_its_name(layout):
    assert Layout(**parse_degrees(str(layout))) == layout


@pytest.mark.parametrize("text", ["tp=8,dcp=4", " TP = 8, DCP=4 ", "tp=8 dcp=4,", "dcp=4,tp=8\r\n"])
def test_spacing_case_and_order_are_free(text):
    assert parse_degrees(text) == {"tp": 8, "dcp": 4}


@pytest.mark.parametrize(
    ("text", "named"),
    [("tp8", "tp8"), ("cp=2", "cp=2"), ("tp=-1", "tp=-1"), ("tp=2,tp=4", "twice"), ("", "like")],
)
def test_an_unreadable_layout_names_the_part(text, named):
    with pytest.raises(BadInputError, match=named):
        parse_degrees(text)


@pytest.mark.parametrize("degree", [0, -2, 2.0, True, "2"])
def test_degrees_are_whole_and_positive(degree):
    with pytest.raises(BadInputError, match="dcp must be"):
        Layout(dcp=degree)


def test_rules_that_hold_on_every_engine():
    assert Layout(tp=8, dcp=3).broken_rule() == "dcp=3 must divide tp=8"
    assert Layout(tp=2, dp=2, ep=8).broken_rule() == "ep=8 must divide tp × dp = 4"
    assert Layout(tp=2, dcp=2, dp=4, ep=8).broken_rule() is None
