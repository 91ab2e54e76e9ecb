"""Writes sample.csv, which lists the assessed buildings in manual review order."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.files import write_bytes
from dmgbench.metrics.sampling import compute_sample_order


def write_sample_csv(path: Path, building_ids: NDArray[np.integer], lon_lat: NDArray[np.float64], seed: int) -> None:
    """Write the buildings in sampling order, with an empty `damage` column.

    Args:
        path: Output file.
        building_ids: IDs of the assessed buildings.
        lon_lat: `(n, 2)` longitude and latitude of a point on each building.
        seed: Seed of the sampling order.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    sample_order = compute_sample_order(building_ids, seed)
    rows = zip(building_ids[sample_order].tolist(), lon_lat[sample_order].tolist(), strict=True)
    lines = (f"{building_id},{lon:.7f},{lat:.7f},\n" for building_id, (lon, lat) in rows)
    write_bytes(path, ("building_id,lon,lat,damage\n" + "".join(lines)).encode())
