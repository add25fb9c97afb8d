"""Check that a wheel holds every file of the four source folders, and the licences: wheel_contents.py WHEEL."""

import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLACES = {
    "tuner": "tilewright",
    "records": "tilewright/records",
    "schedules": "tilewright/schedules",
    "search_space": "tilewright/search_space",
}
CARRIED = "tilewright/site-packages"
DRIVER = "tilewright/runtime/plan/libdriver.so"


def source_files():
    """Yield the name that each source file has in the wheel."""
    for folder, place in PLACES.items():
        for path in (ROOT / folder).rglob("*"):
            relative = path.relative_to(ROOT / folder)
            if path.is_file() and not {"__pycache__", "site-packages"} & set(relative.parts):
                yield f"{place}/{relative}"


with zipfile.ZipFile(sys.argv[1]) as wheel:
    missing = {*source_files(), DRIVER, f"{CARRIED}/xgboost/lib/libxgboost.so"} - set(wheel.namelist())
    assert not missing, f"the wheel lacks {sorted(missing)}"
    assert b"License: Apache-2.0" in wheel.read(f"{CARRIED}/licenses/METADATA"), "XGBoost has another licence"
    assert b"Apache License" in wheel.read(f"{CARRIED}/licenses/LICENSE")
    notice = wheel.read(f"{CARRIED}/licenses/NOTICE").decode()
    bundled = [Path(name).name for name in wheel.namelist() if name.startswith(f"{CARRIED}/xgboost_cpu.libs/")]
    assert all(library.partition("-")[0] in notice for library in bundled), f"NOTICE must name each of {bundled}"
