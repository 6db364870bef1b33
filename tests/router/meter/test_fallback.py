"""A model that is overloaded, out of reach or retired is stood in for. Every reply here is simulated."""

from support import agent, scripted

from tierroute.testing import Fault

OPUS, SONNET, HAIKU = "claude-opus-5-5", "claude-sonnet-5-5", "claude-haiku-5-5"
DOWN = Fault.status(529)


def test_the_stand_in_answers_after_two_tries():
    router, sim = scripted(agent(model="opus"), DOWN, DOWN, "Done.", fallback={"opus": ["sonnet"]})
    result = router.run("Help.")

    assert (result.unwrap(), [each.model for each in sim.requests]) == ("Done.", [OPUS, OPUS, SONNET])
    assert [(line.model, line.in_place_of) for line in result.receipt] == [(OPUS, None), (SONNET, OPUS)]
