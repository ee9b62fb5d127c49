"""Invented rows and wheels."""

import zipfile
from dataclasses import asdict

from benchmarks.support.machine import Machine
from benchmarks.support.rows import UNTIMED, Entry, Row, merge_json


def machine(device="NVIDIA H100 80GB HBM3", kind="cuda", date="2030-01-02T03:04:05+00:00"):
    return Machine(device, kind, 2, {"torch": "2.11.0"}, date)


def op_row(
    contender,
    seconds,
    *,
    size=4096,
    rows=8192,
    mib=1,
    status="ok",
    note="",
    late=0,
    rounds=5,
    softcap=None,
    suite="op",
    **where,
):
    facts = {"model": f"D={size}", "rows": rows, "hidden_size": size, "vocab_size": 1000, "softcap": softcap}
    entry = Entry(suite, f"D={size}, N={rows}", contender, facts=facts)
    stats = {"median": seconds, "iqr": 0.03 * seconds, "rounds": rounds} if status == "ok" else {}
    return Row(entry, machine(**where), status, note, mib * 2**20, late_rounds=late, stats=stats)


def write_rows(folder, *rows):
    saved = {"benchmarks": [], UNTIMED: []}
    for row in map(asdict, rows):
        stats = row.pop("stats")
        saved["benchmarks" if stats else UNTIMED].append({"extra_info": row, "stats": stats})
    merge_json(folder, saved)


def write_wheel(folder, package, source="", version="1.0"):
    folder.mkdir(exist_ok=True)
    about = f"{package}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{package}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{package}/__init__.py", source)
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
