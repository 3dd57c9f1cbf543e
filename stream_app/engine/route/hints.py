"""Keys that were plainly meant as one of an event's fields. To ignore one would change a result."""

import re
from functools import lru_cache

# By field: what its other names look like, in small letters and with no punctuation.
_OTHER_NAMES = {
    "unit": r"(unit|user|anonymous|distinct|visitor|customer|device|account|subject)(id|key)?|uid",
    "metric": r"(metric|event|goal)(name|key|type|id)?|name|action",
    "experiment": r"(experiment|exp|abtest)(id|name|key|slug)?",
    "arm": r"(assigned|experiment)?(arm|variant|variation|treatment)(id|name|key)?",
    "propensity": r"propensity(score)?|(assignment)?probability",
    "value": r"(order|purchase|event|metric|total|sub|gross|net)?(value|revenue|amount|total|price)"
    r"(paid|(in)?cents|micros|usd|eur|gbp)?",
    "ts": r"(event|original|client|unix|epoch|derived|collector)?(ts|time|timestamp|tstamp|datetime|date)"
    r"(ms|millis|micros|utc)?|(occurr?ed|created|happened|sent|recorded)(at|on|time)",
}


@lru_cache(maxsize=4096)
def folded_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


@lru_cache(maxsize=4096)
def field_meant_by(key: str) -> str | None:
    return next(
        (field for field, names in _OTHER_NAMES.items() if re.fullmatch(names, folded_key(key))), None
    )
