"""Events as senders write them, each with what it means or with words that its refusal must have."""

from hypothesis import strategies as st

from stream_app.model.placeholders import is_placeholder

AT_MS = 1_798_887_180_000  # 2027-01-02T10:53:00Z

CONFIG = """
[experiments.checkout]
arms = ["control", "green"]
metrics = [
  { name = "purchase" },
  { name = "revenue", kind = "sum", range = [0, 100_000] },
  { name = "minutes_watched", kind = "sum", range = [0, 100] },
]
window = "10m"

[sources.web]
ts = "at"
id = "message"
zone = "Europe/Paris"
exposures = [{ where = { event = "seen" }, unit = "user", experiment_name = "checkout" }]
outcomes = [
  { where = { event = "purchase" }, unit = ["user", "device"], metric = "purchase", value = "total" },
  { where = { event = "revenue" }, unit = ["user", "device"], metric = "revenue", value = "total" },
]
"""

PLACEHOLDERS = [
    *("undefined", "UNDEFINED", "null", "NULL", "Null", '"null"', " null\n", "(null)", "<null>", "None"),
    *("nil", "<nil>", "%!s(<nil>)", "<no value>", "NaN", "nan", "NA", "<NA>", "NaT", "\\N", "N/A", "#N/A"),
    *(
        "[object Object]",
        "[object Promise]",
        "true",
        "False",
        " ",
        "\t\n",
        "\u00a0",
        "\u3000",
        "-",
        "{}",
        "[]",
    ),
    *("00000000-0000-0000-0000-000000000000", "{00000000-0000-0000-0000-000000000000}", "0" * 32),
    *("anonymous", "AnonymousUser", "Guest", "unknown", "(not set)", "Optional(nil)", "Optional.empty"),
    *("${userId}", "${user.id2}", "{{user_id}}", "{{ DLV - User ID }}", "{user_id}", "#{id}", "user-${id}"),
    *("{0}", "%s", "$userId", ":id", "<user_id>", "<%= id %>", "user_undefined", "user:null", "uid-None"),
]
REAL_IDS = [
    *(0, -1, "0", "000", "42.0", "042", " u1", "nancy", "banana", "Nils", "nullable", "dev_null", "anon-7"),
    *("a@example.com", "00000000-0000-0000-0000-000000000001", "{7D1E9B3C-2F4A-4B8D-A5C6-E7F8A9B0C1D2}"),
    *("$device:18c", 'Optional("u7")', "two\nlines", "李", 2**70),
]
IDS = [
    (42.0, 42),
    (4.2e15, 4_200_000_000_000_000),
    ({"$oid": "65a1f0c2e4b0a1b2c3d4e5f6"}, "65a1f0c2e4b0a1b2c3d4e5f6"),
    ({"$numberLong": "9007199254740993"}, "9007199254740993"),
    ({"string": "u1"}, "u1"),
]
TIMES = [
    *(
        (form, AT_MS)
        for form in [
            *("2027-01-02T10:53Z", "2027-01-02 10:53:00Z", "2027-01-02t10:53:00z", " 2027-01-02T10:53:00Z "),
            *("2027-01-02 10:53:00+00", "2027-01-02T11:53:00+0100", "2027-01-02 05:53:00 -05:00"),
            *("2027-01-02 10:53:00 UTC", "2027-01-02 10:53:00 +0000 UTC", "2027-01-02 14:53:00 +0400 +04"),
            *(
                "2027-01-02 11:53:00 +0100 CET m=+0.000012",
                "2027/01/02 16:23:00 +0530",
                "20270102T105300Z",
                "2027-01-02 11:53:00 UTC +01:00",
            ),
            *("2027-01-02T11:53+01:00[Europe/Paris]", "2027-01-02T10:53Z[UTC]"),
            *("2027-01-02 11:53:00 Europe/Paris", "Sat, 02 Jan 2027 10:53:00 GMT"),
            *("Sat, 2 Jan 2027 02:53:00 -0800", "Sat, 02 Jan 2027 10:53:00 -0000"),
            *("Sat Jan 02 2027 11:53:00 GMT+0100 (Central European Standard Time)",),
            *("Sat Jan 02 10:53:00 UTC 2027", "Sat Jan 02 10:53:00 +0000 2027"),
            *(1798887180, "1798887180", " 1798887180000 ", "1.79888718E12", {"seconds": "1798887180"}),
            *({"$date": {"$numberLong": "1798887180000"}}, {"$date": "2027-01-02T10:53:00Z"}),
        ]
    ),
    *(
        (form, AT_MS + 123)
        for form in [
            *("2027-01-02 10:53:00.123456789 +0000 UTC", "2027-01-02T10:53:00,123Z", 1798887180.123),
            *("1798887180.123", 1798887180123456, "1798887180123999999", 1798887180123456789),
            *({"_seconds": 1798887180, "_nanoseconds": 123_000_000},),
        ]
    ),
    ("1798887239000", 1798887239000),
]
VALUES = [
    *[("19.99", 19.99), (" 19.99 ", 19.99), ("1e3", 1000), ("+.5", 0.5), ("1,234.50", 1234.5)],
    *[(True, 1), (False, 0), ("true", 1), ("FALSE", 0), ("t", 1), ({"$numberDecimal": "2.50"}, 2.5)],
]
# A field, a value that it cannot have, and words of the refusal.
WRONG = [
    *(("unit", each, repr(each)) for each in PLACEHOLDERS),
    ("unit", True, "true is not an id"),
    ("unit", 42.5, "42.5 is a float"),
    ("unit", 2.0**53, "lost digits"),
    ("unit", ["u1"], 'such as "u42"'),
    ("id", 1.2e20, "lost digits"),
    *(("value", each, "could part decimals or thousands; write 19.99") for each in ("19,99", "1,234")),
    *(("value", each, "such as 19.99") for each in ("$19.99", "NaN", "inf", "", "null", "1_0", [1], "1e16")),
    ("value", None, "'revenue' is a sum; send the amount, such as 19.99"),
    *(
        ("ts", each, 'such as "2027-01-02T10:53:00Z"')
        for each in [
            *(
                "2027-01-02",
                "2027-01-02+01:00",
                "10:53:00Z",
                "01/02/2027 10:53:00 +0000",
                "2027-13-02T10:53Z",
            ),
            *(
                "2027-01-02 10:53:00 CST",
                "2027-01-02 10:53 PM",
                "02 Jan 27 10:53 GMT",
                "2027-01-02T10.5Z",
                "2027-01-02T10:53.5Z",
            ),
            *("undefined", "NaT", "NaN", "Invalid Date", "", 0, True, "0001-01-01 00:00:00 +0000 UTC"),
            *(20270102, "20270102105300", 820_579_980.5, 639_344_839_800_000_000),
        ]
    ),
]
# The keys of an outcome beside its unit, the field that it lacks, and the key that the refusal names.
MISNAMED = [
    *(
        ({"metric": "revenue", key: 45.6}, "value", key)
        for key in ("revenue", "amount", "total", "price", "Value", "VALUE", "orderTotal", "amount_cents")
    ),
    ({"metric": "minutes_watched", "minutesWatched": 3}, "value", "minutesWatched"),
    *(
        ({"metric": "revenue", "value": 10, key: "2020-01-01T00:00:00Z"}, "ts", key)
        for key in ("timestamp", "time", "event_time", "occurred_at", "createdAt", "TS", "@timestamp")
    ),
    ({"metric": "purchase", "ts": None, "Time": 1798887180}, "ts", "Time"),
    *(
        ({"metric": "purchase", key: "banner"}, "experiment", key)
        for key in ("experiment_id", "experimentName")
    ),
    ({"event": "purchase"}, "metric", "event"),
    ({"metric": "purchase", "unit": None, "user_id": "u1"}, "unit", "user_id"),
]


def unit_ids(max_chars):
    return st.text(min_size=1, max_size=max_chars).filter(lambda text: not is_placeholder(text))
