"""What `trainer plan` finds, as its JSON holds it."""

from pathlib import Path

from mixres_trainer.evaluation.metrics import Figures


class Candidate(Figures):
    """Margins are half the width of 95% intervals."""

    resolution: str
    full_share: float
    window_bytes: float
    """Of the summaries and the share, with their batches and receipts."""
    bytes_per_day: int
    """With predictions, heartbeats and pings too."""
    fits: bool
    accuracy: float
    accuracy_margin: float
    points_lost: float
    """Against sending everything at full resolution."""
    points_lost_margin: float
    repeats: int


class Plan(Figures):
    stream: str
    store_version: str | None
    budget: str | None
    budget_per_day: float | None
    within: float | None
    windows_per_day: float
    batch_delay_seconds: float
    windows: int
    """The full-resolution ones that it was tried on."""
    test_split: str
    """The windows that took no part."""
    folds_by: str
    recommended: Candidate
    candidates: list[Candidate]
    """The cheapest first."""
    conclusive: bool
    """False if there is too little data to tell."""
    caveats: list[str]
    policy: Path
    plot: Path
