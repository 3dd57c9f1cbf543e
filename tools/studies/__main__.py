"""Regenerates the tables and pictures of docs/results.md: `python -m tools.studies [SECTION ...]`."""

import argparse
import re
import time

from tools.studies import (
    comparison,
    coverage,
    engine_scenarios,
    exp3eg_claims,
    external,
    held_out,
    naming,
    operating,
    promises,
    scenarios,
    segments,
    ucb_inf_claims,
    upworthy,
    vowpal,
)
from tools.studies.page import PAGE

SECTIONS = {
    "scenarios": scenarios.section,
    "untuned": scenarios.untuned_section,
    "promises": promises.section,
    "naming": naming.section,
    "engine": engine_scenarios.section,
    "coverage": coverage.section,
    "operating": operating.section,
    "external": external.section,
    "segment-coverage": segments.coverage_section,
    "personalise": segments.regret_section,
    "covariates": segments.covariates_section,
    "vowpal": vowpal.section,
    "comparison": comparison.section,
    "upworthy": upworthy.section,
    "held-out": held_out.section,
    "rates": exp3eg_claims.rates_section,
    "bias": exp3eg_claims.bias_section,
    "ucb-inf": ucb_inf_claims.section,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    for name in names:
        if name == "upworthy" and not upworthy.FOLDER.is_dir():
            print(f"{name}: left as it is, since {upworthy.FOLDER} is absent")
            continue
        started = time.process_time()
        body = SECTIONS[name]()
        before, _, after = re.split(f"<!-- /?{name} -->", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- {name} -->\n{body}\n<!-- /{name} -->{after}")
        print(f"{name}: {time.process_time() - started:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
