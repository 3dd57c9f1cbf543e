"""The oracle's rules for an exposure's attributes, as the documents give them."""

from itertools import product

WILD = 1e6  # the one covariate in the traffic that a shard may rein in
LARGEST_SINGLE = 3.4e38


def segments_of(config):
    """By id, each as the set of its label's parts."""
    parts = ([f"{name}={value}" for value in (*values, "other")] for name, values in config.segments.items())
    return [set(each) for each in product(*parts)]


def segment_of(exposure, config):
    own = set()
    for name, values in config.segments.items():
        text = str(exposure.get("attributes", {}).get(name)).strip().lower().removesuffix(".0")
        own.add(f"{name}={text if text in values else 'other'}")
    return segments_of(config).index(own)


def covariates_of(exposure, config):
    """In their metrics' order, with None for one that is no number."""
    names = (config.covariates[metric.name] for metric in config.metrics if metric.name in config.covariates)
    return [_number(exposure.get("attributes", {}).get(name)) for name in names]


def _number(value):
    try:
        return float(value) if abs(float(value)) < LARGEST_SINGLE else None
    except (TypeError, ValueError):
        return None


def shipped_arms(config, arm, choices):
    """By segment. None if a label fits no segment, or two give one segment different arms."""
    labels = {label: set(label.split(",")) for label in choices}
    named = [{choices[k] for k, parts in labels.items() if parts <= own} for own in segments_of(config)]
    all_fit = all(any(parts <= own for own in segments_of(config)) for parts in labels.values())
    return [min(own, default=arm) for own in named] if all_fit and max(map(len, named)) < 2 else None
