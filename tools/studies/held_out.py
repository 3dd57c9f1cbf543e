"""What each part of the default's core rule is worth, on instances that played no part in choosing it."""

import numpy as np

from stream_app.simulation import Revenue
from stream_app.simulation.world import World
from stream_app.stats.arrays import normalised
from stream_app.stats.boundary import DEFAULT_RHO, tabulated_boundary
from stream_app.stats.evidence import Evidence
from stream_app.stats.learner import Learner
from stream_app.stats.policies.exp3eg import Exp3eg
from stream_app.stats.summary import effects
from tools.studies.baselines import scores_of
from tools.studies.page import table
from tools.studies.tuning import tuned_rho

INSTANCES = 48
RUNS = 500
SEED = 31337


def worlds():
    rng = np.random.default_rng(SEED)
    for index in range(INSTANCES):
        arms = rng.choice([2, 2, 3, 3, 4, 5, 6, 10])
        lift = np.exp(rng.uniform(np.log(0.02), np.log(0.5)))
        relative = rng.permutation([1 + lift, 1, *(1 - lift * rng.uniform(0, 1.4, arms - 2))])
        if index % 4:
            base = np.exp(rng.uniform(np.log(0.005), np.log(0.4)))
            variance, more = base * (1 - base), {}
        else:
            base = rng.uniform(0.5, 5)
            variance, more = 110 * base, {"rewards": Revenue()}
        # From about what an even split needs to name a winner to ten times that.
        units = int(25 * arms * variance / (base * lift) ** 2 * 10 ** rng.uniform(0, 1))
        yield World(base * relative, units, 100, rng.choice([0, 0.2]), rng.choice([0, 3]), **more)


class _Margins(Evidence):
    rho, rebate = DEFAULT_RHO, True

    def margins(self, level, metrics=slice(None)):
        variance = self.pair_variance[..., metrics, :, :]
        slack = self.pair_slack[..., metrics, :, :] if self.rebate else None
        return tabulated_boundary(variance + variance.mT, level, self.rho, slack)


class AlteredLearner(Learner):
    """The default's rule on closed units, less some parts. `steepness` gives the paper's form of weights."""

    def __init__(
        self, arms, scales, runs, one_sided=True, steepness=None, top_up=True, indirect=True, **margins
    ):
        class Rule(Exp3eg):
            def _race(self, contest):
                if steepness is None:
                    return super()._race(contest)
                return normalised(np.exp(-steepness * np.minimum(contest.deficit, 1)) * contest.active)

        Rule.top_up *= top_up
        super().__init__(arms, scales, Rule, confidence=1 - 0.05 / (1 if one_sided else arms - 1), runs=runs)
        self.evidence = _Margins(arms, scales, (runs,))
        vars(self.evidence).update(margins)
        self.indirect = indirect

    def effects(self):
        # The learner's own confidence only sets the level of elimination.
        result = effects(self.evidence, 0.95)
        if self.indirect:
            return result
        total, weight = self.evidence.pair_total, np.maximum(self.evidence.pair_weight[:, None], 1e-300)
        return result._replace(estimate=(total - total.mT) / weight * self.evidence.scales[0].span)


def _rho_for_size(world):
    """Tightest where an even split would end, knowing the rewards' variance."""
    arms, units = len(world.means), 10**9
    sums, squares = world.rewards.draw(np.random.default_rng(0), np.full(arms, units), world.means)
    variance = (squares / units - (sums / units) ** 2).mean() / world.scale().span ** 2
    return tuned_rho(variance * world.units / (2 * arms), 0.05 / arms)


PLAIN = {"one_sided": False, "steepness": 2, "top_up": False, "indirect": False, "rebate": False}

ALTERATIONS = {
    "Eliminate by the intervals, not one-sided": lambda world: {"one_sided": False},
    "The paper's weights, exp(-2 deficit)": lambda world: {"steepness": 2},
    "No top-up for thin arms": lambda world: {"top_up": False},
    "Direct comparisons only": lambda world: {"indirect": False},
    "No skew rebate": lambda world: {"rebate": False},
    "**All five: the plain rule**": lambda world: PLAIN,
    "Flatter paper's weights, exp(-deficit)": lambda world: {"steepness": 1},
    "rho = 30": lambda world: {"rho": 30.0},
    "rho tuned to the experiment's size": lambda world: {"rho": _rho_for_size(world)},
}


def _figures(world, seed, settings):
    scores = scores_of(world, RUNS, seed, AlteredLearner, **settings)
    regret, error = scores.regret.mean(), scores.error_sums[-1].max() / RUNS
    return regret, error, regret * error**2, np.minimum(scores.named_at, world.units).mean()


def section():
    def logs(settings):
        return np.log([_figures(world, seed, settings(world)) for seed, world in enumerate(worlds())])

    default, rows = logs(lambda world: {}), []
    for name, settings in ALTERATIONS.items():
        change = logs(settings) - default
        ratios, errors = np.exp(change.mean(0)), change.std(0, ddof=1) / INSTANCES**0.5
        rows.append([name, *(f"{r:.2f} ± {r * e:.2f}" for r, e in zip(ratios, errors, strict=True))])
    return table(["Change from the default", "Regret", "Error", "Regret x error²", "Units to a winner"], rows)
