"""UCB-INF in its paper's setting: one unit at a time, unbounded Gaussian rewards and no floor."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

from stream_app.simulation import Gaussian, plots
from stream_app.simulation.loop import play
from stream_app.simulation.world import World
from stream_app.stats.arrays import highest
from stream_app.stats.evidence import Evidence, Scale
from stream_app.stats.learner import Allocation
from stream_app.stats.policies import POLICIES, Policy, Settings
from stream_app.stats.policies.ucb_inf import UcbInf
from tools.studies.baselines import ClosedOnly
from tools.studies.page import IMAGES, table

ARMS, UNITS, RUNS = 10, 2000, 1000
EVERY = 10  # units between the points of a curve


def paper_world(runs):
    rng = np.random.default_rng(0)
    means = rng.uniform(0, 5, (runs, ARMS)) * (np.arange(ARMS) > 0)
    # The first run is the one drawn, so start at one whose A/B test ends in time, as the paper's does.
    means = np.roll(means, -np.argmax(means[:, 1:].min(-1) > 0.7), axis=0)
    return World(means, UNITS, UNITS, rewards=Gaussian(np.sqrt(rng.uniform(0, 5, (runs, ARMS)))))


class Bare:
    """A policy's own rule on unscaled rewards, without the pairwise sums that it does not read."""

    def __init__(self, rule, world):
        runs = (len(world.means),)
        self.evidence = Evidence(ARMS, [Scale()], runs)
        self.rule = rule(Settings(ARMS, 0, 0.95, UNITS, runs))
        self.rule.world, self.rule.rng = world, np.random.default_rng(1)

    def fold(self, propensities, counts, sums, squares):
        self.evidence.counts += counts
        self.evidence.sums += sums
        self.evidence.squares += squares

    def allocate(self):
        return Allocation(self.rule.shares(self.evidence, None), None, -1, False)


class ExploreThenCommit(Policy):
    """Each arm gets what 80% power at 5% needs for the least true effect over the control."""

    def shares(self, evidence, contest):
        variance = (self.world.rewards.deviation**2).mean(-1, keepdims=True)
        effect = self.world.means[:, 1:].min(-1, keepdims=True)
        needed = np.maximum(2 * (ndtri(0.975) + ndtri(0.8)) ** 2 * variance / effect**2, 2)
        exploring = (evidence.counts < needed).any(-1, keepdims=True)
        return highest(np.where(exploring, -evidence.counts, evidence.rewards()))


class Drawn(UcbInf):
    """Draws where the live policy integrates: the same in distribution, and quicker."""

    def _by_variance(self, counts, variances):
        scores = self.score(variances, np.maximum(counts - 1, 1))
        return highest(np.where(counts < 2, np.inf, scores))

    def score(self, variances, freedom):
        return self.rng.normal(variances / freedom, variances / np.sqrt(freedom))


class DrawnAboutVariance(Drawn):
    def score(self, variances, freedom):
        return self.rng.normal(variances, variances * np.sqrt(2 / freedom))


class LeastCertain(Drawn):
    def score(self, variances, freedom):
        return 2 * variances**2 / freedom


class StopsEarly(Drawn):
    tolerance = 0.5


class OneIndex(Policy):
    """The formula that stands unexplained above the paper's algorithm."""

    def shares(self, evidence, contest):
        counts = np.maximum(evidence.counts, 2)
        bonus = np.sqrt(2 * np.log(UNITS) / counts) + 2 * evidence.variances()[:, 0] ** 2 / (counts - 1)
        return highest(np.where(evidence.counts < 2, np.inf, evidence.rewards() + bonus))


IN_THE_PAPER = {
    "A/B test, then commit": ExploreThenCommit,
    "UCB": POLICIES["ucb"],
    "epsilon-greedy": POLICIES["epsilon-greedy"],
    "UCB-INF": POLICIES["ucb-inf"],
}
OTHERS = {
    "Even split throughout": POLICIES["uniform"],
    "UCB-INF, drawing from N(s², 2s⁴/(n-1))": DrawnAboutVariance,
    "UCB-INF, taking the highest 2s⁴/(n-1)": LeastCertain,
    "UCB-INF, tau = 0.5": StopsEarly,
    "UCB with 2s⁴/(n-1) added to its index": OneIndex,
}


def trace(rule, world):
    """[point, run] regret and errors, and the first run's choices and variance estimates."""
    learner, gaps = Bare(rule, world), world.means.max(-1, keepdims=True) - world.means
    evidence, choices, points = learner.evidence, [], []
    for step in play(world, ClosedOnly(learner), np.random.default_rng(2)):
        choices.append(step.counts[0].argmax())
        if step.units % EVERY == 0:
            variances = evidence.variances()[:, 0]
            errors = (evidence.rewards() - world.means, variances - world.rewards.deviation**2)
            rmse = (np.sqrt((error**2).mean(-1)) for error in errors)
            points.append((np.vecdot(evidence.counts, gaps), *rmse, variances[0]))
    columns = map(np.array, zip(*points, strict=True))
    return dict(zip(("regret", "means", "variances", "estimates"), columns, strict=True), choices=choices)


def section():
    world = paper_world(RUNS)
    traces = {name: trace(rule, world) for name, rule in (IN_THE_PAPER | OTHERS).items()}
    ucb, split = traces["UCB"], traces["A/B test, then commit"]
    rows = []
    for name, each in traces.items():
        both = (each["regret"][-1] <= 2 * ucb["regret"][-1]) & (
            each["variances"][-1] <= 1.5 * split["variances"][-1]
        )
        regret, means, variances = (each[key][-1].mean() for key in ("regret", "means", "variances"))
        rows.append([name, f"{regret:,.0f}", f"{means:.2f}", f"{variances:.2f}", f"{both.mean():.1%}"])
    _draw(world, {name: traces[name] for name in IN_THE_PAPER})
    return table(["Design", "Regret", "RMSE of means", "RMSE of variances", "Runs that fit the claim"], rows)


def _draw(world, traces):
    figure = Figure(figsize=(12, 10), layout="constrained")
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=[2, 2.6, 3.4])
    units = np.arange(EVERY, UNITS + 1, EVERY)
    top.suptitle("Figure 1: the arm that each unit got, in one run")
    bottom.suptitle("Figure 4: each arm's variance estimate in that run; the truth is black")
    regret, error = middle.subplots(1, 2)
    by_arm = bottom.subplots(2, 5, sharex=True, sharey=True).ravel()
    for index, (axes, (name, each)) in enumerate(
        zip(top.subplots(1, 4, sharey=True), traces.items(), strict=True)
    ):
        axes.plot(each["choices"], "|", color=f"C{index}", markersize=6)
        axes.set(title=name, xlabel="units", ylabel="" if index else "arm")
        regret.plot(units, each["regret"].mean(-1), label=name)
        error.plot(units, each["variances"].mean(-1))
        for arm, panel in enumerate(by_arm):
            panel.plot(units, each["estimates"][:, arm], linewidth=1)
    for arm, panel in enumerate(by_arm):
        panel.axhline(world.rewards.deviation[0, arm] ** 2, color="black", linewidth=1)
        panel.set(title=f"arm {arm}, mean {world.means[0, arm]:.1f}", ylim=(-0.2, 8))
    regret.set(title="Figure 2: regret, mean of all runs", xlabel="units")
    error.set(title="Figure 3: RMSE of variances, mean of all runs", xlabel="units", ylim=(0, None))
    regret.legend(frameon=False)
    plots.save(figure, IMAGES / "ucb-inf.png")
