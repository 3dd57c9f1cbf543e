"""The cost of learning, in words."""

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig
from stream_app.model.status import Status


def regret_sentence(config: ExperimentConfig, status: Status) -> str:
    """Of an experiment with closed units."""
    metric, regret = config.metrics[0], status.regret
    if regret.estimate is None:
        has_grown = any(arm.joined_ms is not None for arm in status.arms)
        cause = "not all arms were there from the start" if has_grown else "the effects changed over time"
        return f"No cost of learning is given: {cause}, so no one arm was best throughout."
    is_conversion = metric.kind == "conversion"
    lost = round(regret.estimate) if is_conversion else regret.estimate
    if lost <= 0 or not regret.even_split:
        return "Learning has cost nothing that can be measured so far."
    if is_conversion:
        direction = "fewer" if metric.better == "higher" else "more"
        amount = wording.count(int(lost), f"{direction} {metric.name} conversion")
    else:
        direction = "less" if metric.better == "higher" else "more"
        amount = f"{wording.number(lost)} {direction} in total {metric.name}"
    saved = 1 - regret.estimate / regret.even_split
    compared = (
        f"{abs(saved):.0%} {'less' if saved > 0 else 'more'} than" if abs(saved) >= 0.01 else "the same as"
    )
    whose = "its segment's" if config.personalise else "the"
    return (
        f"Learning has a cost: about {amount} than if every unit had got {whose} leading arm. "
        f"That is {compared} an even split would have cost."
    )
