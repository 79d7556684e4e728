"""Stands in for NVML. A card's utilisation is the number in its file, which whoever holds the card writes."""

import os
from pathlib import Path
from types import SimpleNamespace

NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


NVMLLibraryMismatchError = NVMLError


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 6


def nvmlDeviceGetHandleByIndex(index):
    return Path(os.environ["CARDS"], f"card{index}")


def nvmlDeviceGetName(card):
    return "Stand-in"


def nvmlDeviceGetUUID(card):
    return f"GPU-{card.name}"


def nvmlDeviceGetMigMode(card):
    return [0, 0]


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=int(card.read_text()) if card.exists() else 0)
