"""Draws traffic whose truth is known, and audits it 100 times as it grows. Run it for docs/background/statistics.md."""

import argparse

import numpy as np

from tierroute.benchmarks.audit.api import MAX_SHIFT
from tierroute.benchmarks.audit.reviews import alarms, interval
from tierroute.benchmarks.audit.traffic import split_at_each_point

LOOKS = 100
RUNS_A_LOOK = 200
REVIEWS_A_LOOK = 20
SHARES = (0.7, 0.25, 0.05)


def false_alarms(draws, *, limit=0.02, edges=1, reviews=REVIEWS_A_LOOK, max_shift=0, swing=0, window=LOOKS, seed=1):
    """The shares of the draws with a review alarm, a traffic alarm and either, at any look.

    Every edge is overturned exactly as often as the limit allows. `swing` moves traffic every other look.
    """
    rng = np.random.default_rng(seed)
    of_reviews, of_traffic = np.zeros((2, draws), bool)
    for rank in range(edges):
        overturned = rng.random((draws, LOOKS * reviews)) < limit
        if window == LOOKS:  # An alarm depends only on the reviews up to it.
            of_reviews |= alarms(overturned, limit, rank)[:, reviews - 1 :: reviews].any(axis=1)
        else:
            for seen in _windows(overturned, reviews, window):
                of_reviews |= alarms(seen, limit, rank)[:, -1]
    moved = np.repeat(np.arange(LOOKS) % 2 * swing, RUNS_A_LOOK)
    points = rng.random((draws, LOOKS * RUNS_A_LOOK), np.float32)
    ways = (points > SHARES[0] - moved).astype(np.int8) + (points > 1 - SHARES[2])
    for rank in range(len(SHARES)):
        of_traffic |= _shift_alarms(ways == rank, max_shift, rank, window).any(axis=1)
    return of_reviews.mean(), of_traffic.mean(), (of_reviews | of_traffic).mean()


def _windows(observed, a_look, window):
    return (observed[:, max(0, look - window) * a_look : look * a_look] for look in range(1, LOOKS + 1))


def _shift_alarms(taken, max_shift, rank, window=LOOKS):
    totals = np.cumsum(taken, axis=1, dtype=np.int32)
    found = []
    for look in range(1, LOOKS + 1):
        start = max(0, look - window) * RUNS_A_LOOK
        seen = totals[:, start : look * RUNS_A_LOOK]
        seen = seen - totals[:, start - 1 : start] if start else seen
        found.append(split_at_each_point(seen, max_shift, rank).differ.any(axis=1))
    return np.transpose(found)


def reviews_until_alarm(draws, *, good, limit, seed=2):
    """From a rise from 2% to 8% after `good` reviews, to the first look with an alarm. Infinite if none of 150 has."""
    rates = np.repeat([0.02, 0.08], [good, 150 * REVIEWS_A_LOOK])
    overturned = np.random.default_rng(seed).random((draws, len(rates))) < rates
    return _until(alarms(overturned, limit, 0)[:, good + REVIEWS_A_LOOK - 1 :: REVIEWS_A_LOOK], REVIEWS_A_LOOK)


def runs_until_shift(draws, *, before, after, seed=3):
    """From a shift after half of the looks, at the default tolerance."""
    shares = np.repeat([before, after], LOOKS // 2 * RUNS_A_LOOK)
    taken = np.random.default_rng(seed).random((draws, len(shares))) < shares
    return _until(_shift_alarms(taken, MAX_SHIFT, 1)[:, LOOKS // 2 :], RUNS_A_LOOK)


def _until(at_looks, a_look):
    return np.where(at_looks.any(axis=1), (at_looks.argmax(axis=1) + 1) * a_look, np.inf)


def interval_misses(draws, *, rates, seed=4):
    """The share of the draws in which the interval missed the mean of the rates so far, at any look."""
    rates = np.repeat(rates, LOOKS * REVIEWS_A_LOOK // len(rates))
    seen = np.arange(1, LOOKS + 1) * REVIEWS_A_LOOK
    overturned = np.cumsum(np.random.default_rng(seed).random((draws, len(rates))) < rates, axis=1)[:, seen - 1]
    (low, high), truth = interval(overturned, 0, seen), np.cumsum(rates)[seen - 1] / seen
    return ((truth < low) | (truth > high)).any(axis=1).mean()


def _delays(delays):
    median, late = np.quantile(delays, [0.5, 0.9], method="higher")
    return f"{np.isfinite(delays).mean():.1%} | {median:,.0f} | {late:,.0f}"


def main(draws):
    quiet = {
        "One sampled edge, at a limit of 2%": {},
        "The same, with 200 reviews between looks": {"reviews": 200},
        "Five sampled edges, at a limit of 5%": {"edges": 5, "limit": 0.05},
        "One, and traffic that swings by the default `--max-shift`": {"swing": MAX_SHIFT, "max_shift": MAX_SHIFT},
        "One, and each look sees only the last 30, as with `--since 30d`": {"window": 30},
    }
    for seed, (name, options) in enumerate(quiet.items()):
        print(f"| {name} | {' | '.join(f'{x:.1%}' for x in false_alarms(draws, seed=seed, **options))} |", flush=True)
    for limit in (0.02, 0.04, 0.05):
        for good in (0, 1000, 10_000):
            print(f"| {limit:.0%} | {good:,} | {_delays(reviews_until_alarm(draws, good=good, limit=limit))} |")
    for before, after in ((0.1, 0.2), (0.1, 0.3)):
        print(f"Share {before:.0%} to {after:.0%}: {_delays(runs_until_shift(draws, before=before, after=after))}")
    for rates in ([0.02], [0.3], [0.02, 0.08]):
        print(f"The interval ever missed, at the rates {rates}: {interval_misses(draws, rates=rates):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    main(parser.parse_args().draws)
