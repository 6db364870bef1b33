"""Made-up outcome tables, in each of which one signal tells the hard cases from the easy."""

import json
import random
from pathlib import Path

HAIKU, SONNET, OPUS = "claude-haiku-4-5", "claude-sonnet-5", "claude-opus-4-8"
USD_PER_OUTPUT_TOKEN = {HAIKU: 5e-6, SONNET: 10e-6, OPUS: 25e-6}
TOPICS = ("billing", "shipping", "returns", "legal")


def table(signal=None, cases=400, models=(HAIKU, OPUS), seed=0):
    """Legal cases are hard: Haiku gets few of them right, and Sonnet half."""
    draw, lines = random.Random(seed), []
    for number in range(cases):
        topic, luck = draw.choice(TOPICS), draw.random()
        odds = {HAIKU: 0.15, SONNET: 0.55, OPUS: 0.95} if topic == "legal" else dict.fromkeys(models, 0.95)
        line = {"id": f"case-{number}", "tiers": {}}
        for model in models:
            correct = luck < odds[model]
            signals = {
                "check": {"check_passed": correct or luck > 0.98},
                "score": {"score": round(draw.uniform(0.5, 1) if correct else draw.uniform(0, 0.55), 2)},
                "answer": {"answer": topic},
            }
            cost = draw.randint(100, 300) * USD_PER_OUTPUT_TOKEN[model]
            line["tiers"][model] = {"correct": correct, "cost_usd": cost, **signals.get(signal, {})}
        if signal == "category":
            line["category"] = topic
        if signal == "text":
            line["text"] = f"A question on {topic} from {draw.choice(['Ann', 'Bo', 'Cy'])}, ticket {number}"
        lines.append(line)
    return lines


def saved(lines, name="outcomes.jsonl"):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return str(name)


_NAMES, _THINGS = ("Ann", "Bo", "Cy", "Di", "Eve"), ("apples", "tickets", "pens", "stamps", "eggs", "coins")


def worked_answer(draw, is_shaky):
    """A shaky one comes to a fraction of a thing, or hedges."""
    name, thing = draw.choice(_NAMES), draw.choice(_THINGS)
    sums = [(draw.randint(2, 90), draw.randint(2, 90)) for _ in range(draw.randint(1, 3))]
    steps = [f"{name} has {a} + {b} = {a + b} {thing}." for a, b in sums]
    doubts = [f"That is {draw.uniform(1, 99):.3f} each.", f"Perhaps {name} keeps some."]
    return "\n".join([*steps, *[draw.choice(doubts)] * is_shaky, f"Answer: {sum(sums[-1])}"])


def answered(*signals, cases=300, models=(HAIKU, OPUS), seed=0):
    """All but the last model get a case wrong for one of several causes, and each signal gives away only its own."""
    draw, lines = random.Random(seed), []
    for number in range(cases):
        is_legal = "text" in signals and draw.random() < 0.1
        text = f"A question on {'legal' if is_legal else draw.choice(TOPICS[:3])} from {draw.choice(_NAMES)}"
        line = {"id": f"case-{seed}-{number}", "tiers": {}} | (
            {"text": f"{text}, {number}"} if "text" in signals else {}
        )
        for model in models:
            is_weak = model != models[-1]
            shows = {each: is_weak and draw.random() < 0.25 / len(signals) for each in signals if each != "text"}
            known = {
                "output": {"output": worked_answer(draw, shows.get("output", False))},
                "check": {"check_passed": not shows.get("check")},
                "score": {"score": round(draw.uniform(0, 0.2) if shows.get("score") else draw.uniform(0.8, 1), 2)},
                "agreement": {"agreement": 2 / 3 if shows.get("agreement") else 1},
            }
            outcome = {"correct": not (any(shows.values()) or (is_weak and is_legal))}
            outcome["cost_usd"] = draw.randint(100, 300) * USD_PER_OUTPUT_TOKEN[model]
            line["tiers"][model] = outcome | {key: value for each in shows for key, value in known[each].items()}
        lines.append(line)
    return lines
