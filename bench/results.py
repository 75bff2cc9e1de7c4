"""The results of run.py, as it saves them in JSON: their means, and joining those of several runs."""

import statistics
from collections import defaultdict

MAIN_RIVALS = ("onnxruntime", "openvino")
BEST = " or ".join(MAIN_RIVALS)
"""What the means call the faster of the two, which gives the ratio."""


def leads_of(row: dict) -> dict[str, float]:
    ratio = {BEST: row["ratio"]} if "ratio" in row else {}
    return ratio | row["leads"]


def geometric_means(rows: list[dict]) -> list[dict]:
    """For each set, number of threads and rival: over the models that the rival ran."""
    groups = defaultdict(dict)
    for row in rows:
        for rival, lead in leads_of(row).items():
            groups[row["set"], row["threads"], rival][row["model"]] = lead
    return [
        {
            "set": kind,
            "threads": threads,
            "rival": rival,
            "models": len(leads),
            "mean": statistics.geometric_mean(leads.values()),
            "lowest": min(leads.values()),
            "lowest_model": min(leads, key=leads.get),
        }
        for (kind, threads, rival), leads in groups.items()
    ]


def merge(old: dict, new: dict) -> dict:
    """`new`, with what only `old` measured. Each lead is still from one run; a row's times are from the later."""
    failed_now = {*new["skipped"], *new["failed"]}
    measured_now = {*(row["model"] for row in new["speed"]), *new["startup"], *failed_now}
    rows = {(row["model"], row["threads"]): row for row in old["speed"] if row["model"] not in failed_now}
    for row in new["speed"]:
        key = row["model"], row["threads"]
        rows[key] = _merge_rows(rows[key], row) if key in rows else row
    merged = {
        "machine": old["machine"] | new["machine"],
        "speed": list(rows.values()),
        "startup": old["startup"] | new["startup"],
        "geometric_means": geometric_means(list(rows.values())),
    }
    for outcome in ("skipped", "failed"):
        merged[outcome] = {name: why for name, why in old[outcome].items() if name not in measured_now} | new[outcome]
    return merged


def _merge_rows(old: dict, new: dict) -> dict:
    tried = {*new["leads"], *new["absent"]}
    row = old | new
    for field in ("leads", "absent"):
        row[field] = {rival: value for rival, value in old[field].items() if rival not in tried} | new[field]
    if leads := [lead for rival, lead in row["leads"].items() if rival in MAIN_RIVALS]:
        row["ratio"] = min(leads)  # The later run may have had only the slower of the two.
    return row
