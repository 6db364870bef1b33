"""Small workflows for the tests of `tune`, in which what each model gets right is planted."""

import json
from collections import Counter

from tierroute import Case, Prompt, Router
from tierroute.testing import Reply, Simulator

LONG_PROMPT = "Follow the policy. " * 400
"""Long enough to be cached."""


def cases(count=48, **options):
    return [Case(f"c{n}", f"case {n}", {"output": "ok"}, **options) for n in range(count)]


def number_of(request):
    return int(request.text.split()[1])


def tier_of(request):
    return request.model.split("-")[1]


def needs_sonnet_to_solve(request):
    """Any model can read. Haiku solves only every other case."""
    if request.system.startswith("Read"):
        return Reply(f"read by {tier_of(request)}" if "own words" in request.system else "read", output_tokens=100)
    return Reply("no" if tier_of(request) == "haiku" and number_of(request) % 2 else "ok", output_tokens=100)


def chain(respond=needs_sonnet_to_solve, *, model="opus", prompt="", **options):
    """A router that reads and then solves, and its simulator."""
    simulator = Simulator(respond=respond, **options)
    read = Prompt("read", model=model, effort="high", prompt=f"Read. {prompt}", next="solve")
    solve = Prompt("solve", model=model, effort="high", prompt=f"Solve. {prompt}")
    return Router(read, solve, client=simulator.async_client()), simulator


def models_of(choice):
    return {step: each.model for step, each in choice.items()}


def repeated(bodies):
    """How many of these requests were the same as an earlier one."""
    counts = Counter(json.dumps(body | {"max_tokens": None}, sort_keys=True) for body in bodies)
    return counts.total() - len(counts)
