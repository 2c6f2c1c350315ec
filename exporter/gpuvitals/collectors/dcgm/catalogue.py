"""Field names beyond our table: the lower-case ones of release 1.x, and those that we lack."""

from collections.abc import Collection

from gpuvitals.collectors.dcgm.fields import FIELDS
from gpuvitals.collectors.dcgm.unsupported_fields import unsupported_names

_RENAMED_SINCE_1X = {
    "memory_clock": "MEM_CLOCK",
    "gpu_utilization": "GPU_UTIL",
    "mem_copy_utilization": "MEM_COPY_UTIL",
    "enc_utilization": "ENC_UTIL",
    "dec_utilization": "DEC_UTIL",
    "ecc_sbe_volatile_total": "ECC_SBE_VOL_TOTAL",
    "ecc_dbe_volatile_total": "ECC_DBE_VOL_TOTAL",
    "ecc_sbe_aggregate_total": "ECC_SBE_AGG_TOTAL",
    "ecc_dbe_aggregate_total": "ECC_DBE_AGG_TOTAL",
    "retired_pages_sbe": "RETIRED_SBE",
    "retired_pages_dbe": "RETIRED_DBE",
    "retired_pages_pending": "RETIRED_PENDING",
    "nvlink_flit_crc_error_count_total": "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL",
    "nvlink_data_crc_error_count_total": "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL",
}


def field_of_1x_name(name: str) -> str | None:
    """Returns the current name of a 1.x field such as `dcgm_gpu_temp`."""
    short = name.lower().removeprefix("dcgm_")
    later = f"DCGM_FI_DEV_{_RENAMED_SINCE_1X.get(short, short.upper())}"
    return later if name.lower().startswith("dcgm_") and later in FIELDS else None


def unsupported_among(names: Collection[str]) -> set[str]:
    """Returns, in upper case, the names that are real DCGM fields but are not supported."""
    return {name.upper() for name in names}.intersection(unsupported_names())


def suggestion(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(
        name.upper(), [*FIELDS, *unsupported_names()], n=1, cutoff=0.8
    )
    return f"; did you mean {close[0]}?" if close else ""
